// paste_masks.
#include "core/autograd.h"
#include "core/checks.h"
#include "core/launch.h"
#include "core/registration.h"
#include "core/tensors.h"
#include "ops/paste/problem.h"

namespace torchroi::paste_op {
namespace {

Tensor paste_masks(const Tensor& masks, const Tensor& boxes, c10::SymIntArrayRef image_size,
                   const std::optional<at::Scalar>& threshold, bool aligned) {
  const Checker check("paste_masks", "masks", masks);
  check.require_shape(masks.dim() == 3, "masks", "[K, h, w]", masks);
  check.floating("masks", masks.scalar_type());
  check.rows("boxes", boxes, "[K, 4]", 4, 2, 2);
  check.shape("boxes", boxes, {masks.sym_size(0), 4});
  check.require(image_size.size() == 2, "image_size", "a pair (height, width)", image_size);
  check.number("threshold", known(threshold));
  if (!masks.is_meta()) {
    check.sides("masks", masks.sizes().slice(1), 1);
    check.sides("image_size", C10_AS_INTARRAYREF_SLOW(image_size), 0);
  }
  Tensor output = new_output({masks.sym_size(0), image_size[0], image_size[1]}, masks,
                             threshold ? at::kBool : masks.scalar_type());
  if (output.is_meta() || output.numel() == 0) return output;
  const at::ScalarType arithmetic = arithmetic_type(masks, boxes);
  const Tensor cells = packed(masks, arithmetic);
  const Tensor corners = packed(boxes, arithmetic);
  output.zero_();
  launch("paste_masks", masks.device(), arithmetic,
         PasteProblem{.masks = cells.const_data_ptr(),
                      .boxes = corners.const_data_ptr(),
                      .count = masks.size(0),
                      .mask_height = int(masks.size(1)),
                      .mask_width = int(masks.size(2)),
                      .height = int(output.size(1)),
                      .width = int(output.size(2)),
                      .aligned = aligned,
                      .threshold = known(threshold).value_or(0),
                      .output = output.data_ptr(),
                      .output_dtype = dtype_of(output.scalar_type())});
  return output;
}

TORCH_LIBRARY_FRAGMENT(torchroi, library) {
  define_kernel(
      library,
      "paste_masks(Tensor masks, Tensor boxes, SymInt[2] image_size, Scalar? threshold=0.5, "
      "bool aligned=True) -> Tensor",
      paste_masks, no_derivative("paste_masks: has no derivative; detach masks and boxes"));
}

}  // namespace
}  // namespace torchroi::paste_op
