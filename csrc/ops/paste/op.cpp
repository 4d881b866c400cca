// paste_masks.
#include "core/checks.h"
#include "core/launch.h"
#include "core/registration.h"

namespace torchroi {
namespace {

Tensor paste_masks(const Tensor& masks, const Tensor& boxes, c10::SymIntArrayRef image_size,
                   std::optional<double> threshold, bool aligned) {
  const Checker check("paste_masks", "masks", masks);
  check.require_shape(masks.dim() == 3, "masks", "[K, h, w]", masks);
  check.floating("masks", masks.scalar_type());
  check.rows("boxes", boxes, "[K, 4]", 4, 2, 2);
  check.shape("boxes", boxes, {masks.sym_size(0), 4});
  check.require(image_size.size() == 2, "image_size", "a pair (height, width)", image_size);
  check.number("threshold", threshold.value_or(0));
  if (!masks.is_meta()) {
    check.sides("masks", masks.sizes().slice(1), 1);
    check.sides("image_size", C10_AS_INTARRAYREF_SLOW(image_size), 0);
  }
  Tensor output = new_sparsely_written_output({masks.sym_size(0), image_size[0], image_size[1]},
                                              masks, threshold ? at::kBool : masks.scalar_type());
  if (output.is_meta() || output.numel() == 0) return output;
  const at::ScalarType arithmetic = arithmetic_type(masks, boxes);
  // A probability of 0 passes a threshold that is at most 0 once it is rounded.
  if (threshold && (arithmetic == at::kFloat ? float(*threshold) : *threshold) <= 0)
    output.fill_(true);
  const Tensor cells = packed(masks, arithmetic), corners = packed(boxes, arithmetic);
  Launcher("paste_masks", masks, arithmetic)
      .run(&Kernels::paste,
           PasteProblem{cells.const_data_ptr(), corners.const_data_ptr(), masks.size(0),
                        int(masks.size(1)), int(masks.size(2)), int(output.size(1)),
                        int(output.size(2)), aligned, threshold.value_or(0), output.data_ptr(),
                        dtype_of(output.scalar_type())});
  return output;
}

TORCH_LIBRARY_FRAGMENT(torchroi, library) {
  define_kernel(
      library,
      "paste_masks(Tensor masks, Tensor boxes, SymInt[2] image_size, float? threshold=0.5, "
      "bool aligned=True) -> Tensor",
      paste_masks, no_derivative("paste_masks: has no derivative; detach masks and boxes"));
}

}  // namespace
}  // namespace torchroi
