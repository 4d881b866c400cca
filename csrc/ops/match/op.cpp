// match_boxes.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/where.h>

#include "core/autograd.h"
#include "core/checks.h"
#include "core/launch.h"
#include "core/registration.h"
#include "core/tensors.h"
#include "ops/match/problem.h"

namespace torchroi::match_op {
namespace {

std::tuple<Tensor, Tensor> match_boxes(const Tensor& gt_boxes, const Tensor& boxes,
                                       const at::Scalar& high_threshold,
                                       const at::Scalar& low_threshold, bool allow_low_quality) {
  const Checker check("match_boxes", "gt_boxes", gt_boxes);
  check.rows("gt_boxes", gt_boxes, "[..., G, 4]", 4, 2, kAnyRank);
  check.rows("boxes", boxes, "[..., N, 4], with gt_boxes' leading sizes", 4, gt_boxes.dim(),
             gt_boxes.dim());
  c10::SymDimVector sizes(gt_boxes.sym_sizes().begin(), gt_boxes.sym_sizes().end());
  sizes.end()[-2] = boxes.sym_size(-2);
  check.shape("boxes", boxes, sizes);
  check.number("high_threshold", known(high_threshold));
  const double low = known(low_threshold).value_or(-INFINITY);
  const double high = known(high_threshold).value_or(INFINITY);
  check.require(low <= high, "low_threshold", "a number, at most high_threshold", low);
  sizes.pop_back();
  const IouTypes types(gt_boxes, boxes);
  const Tensor matches = new_output(sizes, boxes, at::kLong);
  const Tensor ious = new_output(sizes, boxes, types.arithmetic);
  if (boxes.is_meta() || boxes.numel() == 0) return {matches, converted(ious, types.result)};
  check.box_count("gt_boxes", gt_boxes.size(-2));
  const Tensor truths = packed(gt_boxes, types.arithmetic);
  const Tensor candidates = packed(boxes, types.arithmetic);
  launch("match_boxes", boxes.device(), types.arithmetic,
         MatchProblem{.truths = truths.const_data_ptr(),
                      .boxes = candidates.const_data_ptr(),
                      .batch = matches.numel() / boxes.size(-2),
                      .truth_count = truths.size(-2),
                      .box_count = boxes.size(-2),
                      .high_threshold = types.rounds() ? float(high) : high,
                      .low_threshold = types.rounds() ? float(low) : low,
                      .allow_low_quality = allow_low_quality,
                      .round_to_float32 = types.rounds(),
                      .matches = matches.data_ptr<int64_t>(),
                      .ious = ious.data_ptr()});
  return {matches, converted(ious, types.result)};
}

// The IoUs get their derivatives by being computed again, from each box and its best truth.
std::tuple<Tensor, Tensor> match_boxes_autograd(const Tensor& gt_boxes, const Tensor& boxes,
                                                const at::Scalar& high_threshold,
                                                const at::Scalar& low_threshold,
                                                bool allow_low_quality) {
  const auto match = [&](const at::Scalar& high, const at::Scalar& low, bool promote) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return TORCHROI_OP(match_boxes).call({gt_boxes, boxes, high, low, promote});
  };
  const Tensors results = match(high_threshold, low_threshold, allow_low_quality);
  if (!needs_derivative({gt_boxes, boxes})) return {results[0], results[1]};
  // An empty box in front stands in for the -1 of having no truth.
  const at::ScalarType dtype = is_wide_integer(gt_boxes) ? at::kLong : results[1].scalar_type();
  const Tensor padded = at::constant_pad_nd(converted(gt_boxes, dtype), {0, 0, 1, 0});
  const Tensor rows = at::arange(padded.sym_numel() / 4, results[0].options())
                          .view_symint(padded.sym_sizes().slice(0, padded.dim() - 1));
  const Tensor best = rows.narrow(-1, 0, 1).add(match(0, 0, false)[0]).add(1);
  const Tensor truths =
      select_rows(padded.flatten(0, -2), best.flatten()).reshape_symint(boxes.sym_sizes());
  const Tensor overlaps = results[1].gt(0).unsqueeze(-1);
  return {results[0],
          TORCHROI_OP(paired_box_iou)
              .call({at::where(overlaps, truths, 0), at::where(overlaps, boxes, 0), "iou"})[0]};
}

TORCH_LIBRARY_FRAGMENT(torchroi, library) {
  define_kernel(
      library,
      "match_boxes(Tensor gt_boxes, Tensor boxes, Scalar high_threshold, Scalar low_threshold, "
      "bool allow_low_quality=False) -> (Tensor, Tensor)",
      match_boxes, &match_boxes_autograd);
}

}  // namespace
}  // namespace torchroi::match_op
