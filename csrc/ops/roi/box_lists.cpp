// `_boxes_to_rois`, which turns a list of boxes for each image into one [K, 5] tensor.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "core/checks.h"
#include "core/registration.h"
#include "core/tensors.h"

namespace torchroi {
namespace {

Tensor boxes_to_rois(at::TensorList boxes, const Tensor& map, std::string_view op) {
  const Checker check(op, "input", map);
  check.require_shape(map.dim() == 4, "input", "[B, C, H, W]", map);
  TORCH_SYM_CHECK(map.sym_size(0).sym_ge(int64_t(boxes.size())), op,
                  ": boxes must have at most one list for each of the ", map.sym_size(0),
                  " images, got ", boxes.size());
  // Narrow boxes could not hold their image's index.
  const at::ScalarType dtype = arithmetic_type(map);
  if (boxes.empty()) return map.new_empty({0, 5}, dtype);
  Tensors rois;
  for (const Tensor& corners : boxes) {
    check.rows("boxes", corners, "[L, 4] in a list", 4, 2, 2);
    // Another level of a pyramid may be float64, and then needs these boxes' every digit.
    const bool precise = IouTypes(corners).arithmetic == at::kDouble && !corners.is_mps();
    const Tensor wide = converted(corners, precise ? at::kDouble : dtype);
    rois.push_back(at::constant_pad_nd(wide, {1, 0}, int64_t(rois.size())));
  }
  return rois.size() == 1 ? rois[0] : at::cat(rois);
}

TORCH_LIBRARY_FRAGMENT(torchroi, library) {
  define_composite(library, "_boxes_to_rois(Tensor[] boxes, Tensor input, str op) -> Tensor",
                   boxes_to_rois);
}

}  // namespace
}  // namespace torchroi
