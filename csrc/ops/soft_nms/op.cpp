// soft_nms.
#include "core/launch.h"
#include "core/registration.h"
#include "ops/nms/selection.h"
#include "ops/soft_nms/derivatives.h"
#include "ops/soft_nms/problem.h"

namespace torchroi::soft_nms_op {
namespace {

std::tuple<Tensor, Tensor> soft_nms(const Tensor& boxes, const Tensor& scores,
                                    const at::Scalar& iou_threshold, std::string_view method,
                                    double sigma, const at::Scalar& score_threshold,
                                    const std::optional<Tensor>& idxs,
                                    std::optional<c10::SymInt> max_output) {
  const Selection call{
      "soft_nms", boxes, scores, idxs, known(iou_threshold), known(score_threshold), max_output};
  const Checker check = call.check(2);
  const bool gaussian = lower_case(method) == "gaussian";
  check.require(gaussian || lower_case(method) == "linear", "method", "\"linear\" or \"gaussian\"",
                method);
  check.require(sigma > 0, "sigma", "above 0", sigma);
  const IouTypes types = types_for(boxes, scores);
  const int64_t most = call.most_kept();
  if (most == 0) return {new_output({0}, boxes, at::kLong), new_output({0}, boxes, types.result)};
  const KeptIndices kept(boxes, most);
  const Tensor decayed = new_output({most}, boxes, types.arithmetic);
  const Tensor corners = packed(boxes, types.arithmetic);
  const Tensor values = packed(scores, types.arithmetic);
  const Tensor groups = group_ids(idxs.value_or(Tensor()));
  launch(call.op, boxes.device(), types.arithmetic,
         SoftNmsProblem{.boxes = corners.const_data_ptr(),
                        .scores = values.const_data_ptr(),
                        .groups = data_or_null<int64_t>(groups),
                        .count = boxes.size(0),
                        .max_output = most,
                        .decay = {gaussian, types.before_rounding(iou_threshold.toDouble()), sigma},
                        .score_threshold = types.before_rounding(score_threshold.toDouble()),
                        .keep = kept.indices(),
                        .keep_scores = decayed.data_ptr(),
                        .keep_count = kept.count()});
  const Tensor keep = kept.result();
  return {keep, converted(KeptIndices::first_of(decayed, keep.size(0)), types.result)};
}

TORCH_LIBRARY_FRAGMENT(torchroi, library) {
  define_kernel(
      library,
      "soft_nms(Tensor boxes, Tensor scores, Scalar iou_threshold=0.3, str method=\"linear\", "
      "float sigma=0.5, Scalar score_threshold=0.001, Tensor? idxs=None, "
      "SymInt? max_output=None) -> (Tensor, Tensor)",
      soft_nms, autograd_kernel(kDerivative));
}

}  // namespace
}  // namespace torchroi::soft_nms_op
