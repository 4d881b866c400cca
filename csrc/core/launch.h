// From tensors to kernels: arithmetic types, outputs, and the call itself.
#pragma once

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "core/kernel.h"

namespace torchroi {

using at::Tensor;

// float64 if any of the tensors is, and otherwise float32.
template <class... Tensors>
at::ScalarType arithmetic_type(const Tensors&... tensors) {
  return ((tensors.scalar_type() == at::kDouble) || ...) ? at::kDouble : at::kFloat;
}

inline Tensor converted(const Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

inline Tensor packed(const Tensor& tensor, at::ScalarType dtype) {
  return converted(tensor, dtype).contiguous();
}

// `table[indices]`, by whichever op has a gradient free of float atomics on the table's device.
inline Tensor select_rows(const Tensor& table, const Tensor& indices) {
  return table.is_cuda() ? table.index(c10::List<std::optional<Tensor>>({indices}))
                         : table.index_select(0, indices);
}

DType dtype_of(at::ScalarType dtype);

// An uninitialised result on `like`'s device.
Tensor new_output(c10::SymIntArrayRef sizes, const Tensor& like, at::ScalarType dtype,
                  at::MemoryFormat format = at::MemoryFormat::Contiguous);

// A result of zeros, most of which will stay so.
Tensor new_sparsely_written_output(c10::SymIntArrayRef sizes, const Tensor& like,
                                   at::ScalarType dtype);

// Makes a tensor's device current, and runs kernels there.
class Launcher final : Runtime {
 public:
  Launcher(std::string_view op, const Tensor& like, at::ScalarType arithmetic);

  template <class Problem>
  void run(void (*Kernels::*kernel)(const Problem&, Runtime&), const Problem& problem) {
    try {
      (kernels_.*kernel)(problem, *this);
    } catch (const std::out_of_range& error) {
      TORCH_CHECK_INDEX(false, op_, ": ", error.what());
    } catch (const std::runtime_error& error) {
      TORCH_CHECK(false, op_, ": ", error.what());
    }
  }

 private:
  int thread_count() const override;
  void run_in_parallel(int copies, const std::function<void()>& body) override;
  void* allocate_bytes(int64_t bytes) override;
  const int64_t* argsort(void* keys, DType dtype, int64_t rows, int64_t columns) override;

  const std::string_view op_;
  const at::Device device_;
  const Kernels& kernels_;
  const c10::DeviceGuard guard_;
  std::vector<Tensor> workspace_;
};

}  // namespace torchroi
