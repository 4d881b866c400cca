// Choosing arithmetic types, converting tensors for kernels, and allocating their outputs.
#pragma once

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

#include "core/kernel.h"

namespace torchroi {

using at::Tensor;

// float64 if any of the tensors is, and otherwise float32.
template <class... Tensors>
at::ScalarType arithmetic_type(const Tensors&... tensors) {
  return ((tensors.scalar_type() == at::kDouble) || ...) ? at::kDouble : at::kFloat;
}

// An integer dtype whose values float32 cannot all hold.
inline bool is_wide_integer(const Tensor& tensor) {
  return !tensor.is_floating_point() && tensor.element_size() >= 4;
}

// The types in which the IoUs of some boxes are computed, and then returned and compared. They
// differ for int32 and int64 boxes, whose corners float32 would round.
struct IouTypes {
  at::ScalarType arithmetic, result;

  template <class... Tensors>
  explicit IouTypes(const Tensors&... boxes)
      : arithmetic((is_wide_integer(boxes) || ...) ? at::kDouble : arithmetic_type(boxes...)),
        result(arithmetic_type(boxes...)) {}

  bool rounds() const { return arithmetic != result; }
  // A threshold that a computed value is above exactly if, both rounded, it is above `threshold`.
  double before_rounding(double threshold) const;
};

inline Tensor converted(const Tensor& tensor, at::ScalarType dtype) {
  if (tensor.scalar_type() == dtype) return tensor;
  // MPS has no float64.
  return (dtype == at::kDouble && tensor.is_mps() ? tensor.cpu() : tensor).to(dtype);
}

inline Tensor packed(const Tensor& tensor, at::ScalarType dtype) {
  return converted(tensor, dtype).contiguous();
}

// `table[indices]`, by whichever op has a gradient free of float atomics on the table's device.
inline Tensor select_rows(const Tensor& table, const Tensor& indices) {
  return table.is_cuda() ? table.index(c10::List<std::optional<Tensor>>({indices}))
                         : table.index_select(0, indices);
}

template <class T>
const T* data_or_null(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<T>() : nullptr;
}

DType dtype_of(at::ScalarType dtype);

// An uninitialised result on `like`'s device.
Tensor new_output(c10::SymIntArrayRef sizes, const Tensor& like, at::ScalarType dtype,
                  at::MemoryFormat format = at::MemoryFormat::Contiguous);

}  // namespace torchroi
