// nms, batched_nms, padded_nms and soft_nms.
#include <ATen/core/LegacyTypeDispatch.h>

#include "core/checks.h"
#include "core/launch.h"
#include "core/registration.h"
#include "ops/iou/derivatives.h"

namespace torchroi {
namespace {

using Groups = std::optional<Tensor>;

struct Selection {
  const char* op;
  const Tensor &boxes, &scores;
  const Groups& groups;
  double iou_threshold;
  std::optional<double> score_threshold;
  std::optional<int64_t> max_output;

  Checker check(int64_t rank) const {
    const Checker check(op, "boxes", boxes);
    check.rows("boxes", boxes, rank == 2 ? "[N, 4]" : "[B, N, 4]", 4, rank, rank);
    check.per_box("scores", scores, boxes);
    if (groups) check.per_box("idxs", *groups, boxes);
    check.require(iou_threshold >= 0, "iou_threshold", "a number, at least 0", iou_threshold);
    check.number("score_threshold", score_threshold.value_or(0));
    check.require(max_output.value_or(0) >= 0, "max_output", "at least 0", max_output.value_or(0));
    if (!boxes.is_meta()) check.box_count("boxes", boxes.size(-2));
    return check;
  }

  int64_t most_kept() const { return std::min(boxes.size(0), max_output.value_or(kMaxBoxes)); }

  // Equal ids give equal integers, whatever their dtype.
  Tensor group_ids() const {
    if (!groups) return {};
    if (!groups->is_floating_point()) return packed(*groups, at::kLong);
    return groups->to(at::kDouble).add(0.0).contiguous().view(at::kLong);
  }
};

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

template <class T>
const T* data_or_null(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<T>() : nullptr;
}

void run_nms(const Selection& call, int64_t images, int64_t max_output, int64_t* keep,
             int64_t* keep_count) {
  const at::ScalarType arithmetic = arithmetic_type(call.boxes);
  const Tensor boxes = packed(call.boxes, arithmetic), scores = rankable(call.scores);
  const Tensor eligible =
      call.score_threshold ? above(call.scores, *call.score_threshold) : Tensor();
  const Tensor groups = call.group_ids();
  Launcher(call.op, boxes, arithmetic)
      .run(&Kernels::nms, NmsProblem{boxes.const_data_ptr(), scores.const_data_ptr(),
                                     dtype_of(scores.scalar_type()), data_or_null<bool>(eligible),
                                     data_or_null<int64_t>(groups), images, boxes.size(-2),
                                     max_output, call.iou_threshold, keep, keep_count});
}

// Variable-length results carry their length in a last element. Reading it is the one host wait.
int64_t trim_to_count(const Tensor& keep) {
  const int64_t last = keep.size(0) - 1;
  const int64_t count =
      keep.is_cpu() ? keep.const_data_ptr<int64_t>()[last] : keep[last].item<int64_t>();
  keep.resize_({count});
  return count;
}

Tensor variable_length_nms(const Selection& call) {
  const at::AutoDispatchBelowADInplaceOrView indices_have_no_gradient;
  call.check(2);
  const int64_t most = call.most_kept();
  const Tensor keep = new_output({most ? most + 1 : 0}, call.boxes, at::kLong);
  if (most == 0) return keep;
  run_nms(call, 1, most, keep.data_ptr<int64_t>(), keep.data_ptr<int64_t>() + most);
  trim_to_count(keep);
  return keep;
}

Tensor nms(const Tensor& boxes, const Tensor& scores, double iou_threshold,
           std::optional<double> score_threshold, std::optional<int64_t> max_output) {
  return variable_length_nms(
      {"nms", boxes, scores, {}, iou_threshold, score_threshold, max_output});
}

Tensor batched_nms(const Tensor& boxes, const Tensor& scores, const Tensor& idxs,
                   double iou_threshold, std::optional<double> score_threshold,
                   std::optional<int64_t> max_output) {
  // torchvision takes torch.tensor([]) for no boxes.
  const bool shapeless = boxes.dim() == 1 && boxes.numel() == 0;
  return variable_length_nms({"batched_nms", shapeless ? boxes.reshape({0, 4}) : boxes, scores,
                              idxs, iou_threshold, score_threshold, max_output});
}

std::tuple<Tensor, Tensor> padded_nms(const Tensor& boxes, const Tensor& scores,
                                      double iou_threshold, int64_t max_output, const Groups& idxs,
                                      std::optional<double> score_threshold) {
  const at::AutoDispatchBelowADInplaceOrView indices_have_no_gradient;
  const Selection call{"padded_nms",  boxes,           scores,    idxs,
                       iou_threshold, score_threshold, max_output};
  call.check(3).box_count("max_output", max_output);
  const Tensor keep = new_output({boxes.sym_size(0), max_output}, boxes, at::kLong);
  const Tensor counts = new_output({boxes.sym_size(0)}, boxes, at::kLong);
  if (boxes.is_meta()) return {keep, counts};
  if (boxes.numel() == 0 || max_output == 0) return {keep.fill_(-1), counts.zero_()};
  run_nms(call, boxes.size(0), max_output, keep.data_ptr<int64_t>(), counts.data_ptr<int64_t>());
  return {keep, counts};
}

at::ScalarType soft_nms_type(const Tensor& boxes, const Tensor& scores) {
  const bool wide_integers = !scores.is_floating_point() && scores.element_size() >= 4;
  return wide_integers ? at::kDouble : arithmetic_type(boxes, scores);
}

std::tuple<Tensor, Tensor> soft_nms(const Tensor& boxes, const Tensor& scores, double iou_threshold,
                                    std::string_view method, double sigma, double score_threshold,
                                    const Groups& idxs, std::optional<int64_t> max_output) {
  const Selection call{"soft_nms", boxes, scores, idxs, iou_threshold, score_threshold, max_output};
  const Checker check = call.check(2);
  check.require(method == "linear" || method == "gaussian", "method", "\"linear\" or \"gaussian\"",
                method);
  check.require(sigma > 0, "sigma", "above 0", sigma);
  const at::ScalarType arithmetic = soft_nms_type(boxes, scores);
  const int64_t most = call.most_kept();
  const Tensor keep = new_output({most ? most + 1 : 0}, boxes, at::kLong);
  const Tensor decayed = new_output({most}, boxes, arithmetic);
  if (most == 0) return {keep, decayed};
  const Tensor corners = packed(boxes, arithmetic), values = packed(scores, arithmetic),
               groups = call.group_ids();
  Launcher(call.op, boxes, arithmetic)
      .run(&Kernels::soft_nms, SoftNmsProblem{corners.const_data_ptr(),
                                              values.const_data_ptr(),
                                              data_or_null<int64_t>(groups),
                                              boxes.size(0),
                                              most,
                                              {method == "gaussian", iou_threshold, sigma},
                                              score_threshold,
                                              keep.data_ptr<int64_t>(),
                                              decayed.data_ptr(),
                                              keep.data_ptr<int64_t>() + most});
  return {keep, decayed.resize_({trim_to_count(keep)})};
}

TORCH_LIBRARY_FRAGMENT(torchroi, library) {
  const auto no_gradient = torch::CppFunction::makeFallthrough;
  define_kernel(
      library,
      "nms(Tensor boxes, Tensor scores, float iou_threshold, float? score_threshold=None, "
      "int? max_output=None) -> Tensor",
      nms, no_gradient());
  define_kernel(library,
                "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold, "
                "float? score_threshold=None, int? max_output=None) -> Tensor",
                batched_nms, no_gradient());
  define_kernel(library,
                "padded_nms(Tensor boxes, Tensor scores, float iou_threshold, int max_output, "
                "Tensor? idxs=None, float? score_threshold=None) -> (Tensor, Tensor)",
                padded_nms, no_gradient());
  define_kernel(
      library,
      "soft_nms(Tensor boxes, Tensor scores, float iou_threshold=0.3, str method=\"linear\", "
      "float sigma=0.5, float score_threshold=0.001, Tensor? idxs=None, "
      "int? max_output=None) -> (Tensor, Tensor)",
      soft_nms, autograd_kernel(kSoftNmsDerivative));
}

}  // namespace
}  // namespace torchroi
