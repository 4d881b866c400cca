#include "core/launch.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include <atomic>

namespace torchroi {
namespace {

std::atomic<const Backend*> cpu_override{nullptr};

// torch's own choice, so that ATEN_CPU_CAPABILITY governs both.
const Backend& native_cpu_backend() {
#ifdef __x86_64__
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return avx512_backend();
  if (capability == "AVX2") return avx2_backend();
#endif
  return baseline_backend();
}

const Backend& backend_for(std::string_view op, at::Device device) {
  if (device.is_cpu()) {
    static const Backend& native = native_cpu_backend();
    const Backend* other = cpu_override;
    return other ? *other : native;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(device.is_cuda(), op,
                              ": tensors must be on the CPU or a CUDA device, got ", device);
#ifdef TORCHROI_WITH_CUDA
  return cuda_backend();
#else
  TORCH_CHECK(false, op, ": got tensors on ", device, ", but torchroi was built without CUDA. ",
              "With a CUDA toolkit installed, run in torchroi's source folder: ",
              "FORCE_CUDA=1 pip install --force-reinstall --no-deps --no-cache-dir .");
#endif
}

// Faulting a large output in by 4 KB pages takes longer than computing it.
void advise_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (tensor.nbytes() < 2 * kHugePage) return;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  const uintptr_t first = (begin + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = (begin + tensor.nbytes()) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace

void torchroi_set_cpu_backend(const Backend* backend) {
  cpu_override = backend;
}

DType dtype_of(at::ScalarType dtype) {
  if (dtype == at::kFloat) return DType::Float32;
  if (dtype == at::kDouble) return DType::Float64;
  if (dtype == at::kHalf) return DType::Float16;
  if (dtype == at::kBFloat16) return DType::BFloat16;
  if (dtype == at::kLong) return DType::Int64;
  TORCH_INTERNAL_ASSERT(dtype == at::kByte || dtype == at::kBool);
  return DType::UInt8;
}

Tensor new_output(c10::SymIntArrayRef sizes, const Tensor& like, at::ScalarType dtype,
                  at::MemoryFormat format) {
  Tensor output = at::empty_symint(sizes, like.options().dtype(dtype), format);
  if (output.is_cpu()) advise_huge_pages(output);
  return output;
}

// calloc leaves large blocks unmapped, so pages that are never written take no memory. Its small
// pages are slower to fault in, so it is kept for outputs whose size is a burden.
Tensor new_sparsely_written_output(c10::SymIntArrayRef sizes, const Tensor& like,
                                   at::ScalarType dtype) {
  constexpr size_t kBurdensome = 256 << 20;
  const Tensor output = new_output(sizes, like, dtype);
  if (output.is_meta()) return output;
  if (!output.is_cpu() || output.nbytes() < kBurdensome) return output.zero_();
  void* zeros = std::calloc(output.nbytes(), 1);
  if (!zeros) throw std::bad_alloc();
  output.storage().set_data_ptr_noswap({zeros, zeros, std::free, output.device()});
  return output;
}

Launcher::Launcher(std::string_view op, const Tensor& like, at::ScalarType arithmetic)
    : op_(op),
      device_(like.device()),
      kernels_(backend_for(op, device_).*
               (arithmetic == at::kDouble ? &Backend::float64 : &Backend::float32)),
      guard_(device_) {}

int Launcher::thread_count() const {
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

void Launcher::run_in_parallel(int copies, const std::function<void()>& body) {
  at::parallel_for(0, copies, 1, [&](int64_t, int64_t) { body(); });
}

// The caching allocator reuses this memory in stream order, so it may be freed while kernels run.
void* Launcher::allocate_bytes(int64_t bytes) {
  return workspace_.emplace_back(at::empty({bytes}, at::device(device_).dtype(at::kByte)))
      .data_ptr();
}

const int64_t* Launcher::argsort(void* keys, DType dtype, int64_t rows, int64_t columns) {
  const auto options = at::device(device_).dtype(dtype == DType::Int32 ? at::kInt : at::kLong);
  const int64_t sizes[] = {rows, columns};
  const Tensor order = at::for_blob(keys, sizes)
                           .options(options)
                           .target_device(device_)
                           .make_tensor()
                           .argsort(/*stable=*/true, 1);
  return workspace_.emplace_back(order.contiguous()).const_data_ptr<int64_t>();
}

}  // namespace torchroi
