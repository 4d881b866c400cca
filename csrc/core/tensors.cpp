#include "core/tensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_native.h>
#include <sys/mman.h>

#include <cmath>

namespace torchroi {
namespace {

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

double IouTypes::before_rounding(double threshold) const {
  if (!rounds()) return threshold;
  const float rounded = float(threshold);
  const double halfway = (double(rounded) + double(std::nextafter(rounded, INFINITY))) / 2;
  if (!std::isfinite(halfway)) return rounded;
  return float(halfway) == rounded ? halfway : std::nextafter(halfway, -double(INFINITY));
}

DType dtype_of(at::ScalarType dtype) {
  if (dtype == at::kFloat) return DType::Float32;
  if (dtype == at::kDouble) return DType::Float64;
  if (dtype == at::kHalf) return DType::Float16;
  if (dtype == at::kBFloat16) return DType::BFloat16;
  if (dtype == at::kLong) return DType::Int64;
  if (dtype == at::kBool) return DType::Bool;
  TORCH_INTERNAL_ASSERT(dtype == at::kByte);
  return DType::UInt8;
}

Tensor new_output(c10::SymIntArrayRef sizes, const Tensor& like, at::ScalarType dtype,
                  at::MemoryFormat format) {
  if (!like.is_cpu()) return at::empty_symint(sizes, like.options().dtype(dtype), format);
  // Going through the dispatcher again would be a tenth of a small call's time.
  Tensor output = at::native::empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), dtype, at::kStrided,
                                        at::kCPU, /*pin_memory=*/false, format);
  advise_huge_pages(output);
  return output;
}

}  // namespace torchroi
