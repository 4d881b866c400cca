// nms, batched_nms and padded_nms.
#include <ATen/core/LegacyTypeDispatch.h>

#include "core/launch.h"
#include "core/registration.h"
#include "ops/nms/problem.h"
#include "ops/nms/selection.h"

namespace torchroi::nms_op {
namespace {

// The scores in one of the three types that kernels rank, in the same order.
Tensor rankable(const Tensor& scores) {
  const at::ScalarType dtype = scores.scalar_type();
  if (dtype == at::kUInt64) return scores.contiguous().view(at::kLong).bitwise_xor(INT64_MIN);
  return packed(scores, scores.is_floating_point() ? arithmetic_type(scores) : at::kLong);
}

// torch compares integers with a Python float as floats, but has no kernel for some of them.
Tensor above(const Tensor& scores, double threshold) {
  const bool comparable = scores.is_floating_point() && scores.element_size() > 1;
  return (comparable ? scores : scores.to(c10::get_default_dtype_as_scalartype()))
      .gt(threshold)
      .contiguous();
}

void run_nms(const Selection& call, int64_t images, int64_t max_output, int64_t* keep,
             int64_t* keep_count) {
  const IouTypes types(call.boxes);
  const Tensor boxes = packed(call.boxes, types.arithmetic);
  const Tensor scores = rankable(call.scores);
  const Tensor eligible =
      call.score_threshold ? above(call.scores, *call.score_threshold) : Tensor();
  const Tensor groups = group_ids(call.groups.value_or(Tensor()));
  launch(call.op, boxes.device(), types.arithmetic,
         NmsProblem{.boxes = boxes.const_data_ptr(),
                    .scores = scores.const_data_ptr(),
                    .score_dtype = dtype_of(scores.scalar_type()),
                    .eligible = data_or_null<bool>(eligible),
                    .groups = data_or_null<int64_t>(groups),
                    .images = images,
                    .count = boxes.size(-2),
                    .max_output = max_output,
                    .iou_threshold = types.before_rounding(call.iou_threshold.value()),
                    .keep = keep,
                    .keep_count = keep_count});
}

Tensor variable_length_nms(const Selection& call) {
  const at::AutoDispatchBelowADInplaceOrView indices_have_no_gradient;
  call.check(2);
  const int64_t most = call.most_kept();
  if (most == 0) return new_output({0}, call.boxes, at::kLong);
  const KeptIndices kept(call.boxes, most);
  run_nms(call, 1, most, kept.indices(), kept.count());
  return kept.result();
}

Tensor nms(const Tensor& boxes, const Tensor& scores, const at::Scalar& iou_threshold,
           const std::optional<at::Scalar>& score_threshold,
           std::optional<c10::SymInt> max_output) {
  return variable_length_nms(
      {"nms", boxes, scores, {}, known(iou_threshold), known(score_threshold), max_output});
}

Tensor batched_nms(const Tensor& boxes, const Tensor& scores, const Tensor& idxs,
                   const at::Scalar& iou_threshold,
                   const std::optional<at::Scalar>& score_threshold,
                   std::optional<c10::SymInt> max_output) {
  // torchvision takes torch.tensor([]) for no boxes.
  const bool shapeless = boxes.dim() == 1 && boxes.numel() == 0;
  return variable_length_nms({"batched_nms", shapeless ? boxes.reshape({0, 4}) : boxes, scores,
                              idxs, known(iou_threshold), known(score_threshold), max_output});
}

std::tuple<Tensor, Tensor> padded_nms(const Tensor& boxes, const Tensor& scores,
                                      const at::Scalar& iou_threshold, c10::SymInt max_output,
                                      const std::optional<Tensor>& idxs,
                                      const std::optional<at::Scalar>& score_threshold) {
  const at::AutoDispatchBelowADInplaceOrView indices_have_no_gradient;
  const Selection call{"padded_nms",           boxes,     scores, idxs, known(iou_threshold),
                       known(score_threshold), max_output};
  call.check(3).box_count("max_output", max_output.maybe_as_int().value_or(0));
  const Tensor keep = new_output({boxes.sym_size(0), max_output}, boxes, at::kLong);
  const Tensor counts = new_output({boxes.sym_size(0)}, boxes, at::kLong);
  if (boxes.is_meta()) return {keep, counts};
  if (boxes.numel() == 0 || max_output == 0) return {keep.fill_(-1), counts.zero_()};
  run_nms(call, boxes.size(0), max_output.expect_int(), keep.data_ptr<int64_t>(),
          counts.data_ptr<int64_t>());
  return {keep, counts};
}

TORCH_LIBRARY_FRAGMENT(torchroi, library) {
  const auto no_gradient = torch::CppFunction::makeFallthrough;
  define_kernel(
      library,
      "nms(Tensor boxes, Tensor scores, Scalar iou_threshold, Scalar? score_threshold=None, "
      "SymInt? max_output=None) -> Tensor",
      nms, no_gradient());
  define_kernel(library,
                "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, Scalar iou_threshold, "
                "Scalar? score_threshold=None, SymInt? max_output=None) -> Tensor",
                batched_nms, no_gradient());
  define_kernel(library,
                "padded_nms(Tensor boxes, Tensor scores, Scalar iou_threshold, SymInt max_output, "
                "Tensor? idxs=None, Scalar? score_threshold=None) -> (Tensor, Tensor)",
                padded_nms, no_gradient());
}

}  // namespace
}  // namespace torchroi::nms_op
