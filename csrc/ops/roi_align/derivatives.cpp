// Derivatives of RoIAlign. It is linear in the features, so its forward and its backward are each
// other's derivatives.
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "ops/iou/derivatives.h"
#include "ops/roi/call.h"

namespace torchroi {
namespace {

using Needs = Derivative::Needs;

// `_roi_align_backward` takes grad and rois, then these four, and then the options.
enum { kImages = 2, kSizes, kDtypes, kChannelsLast, kBackwardOptions };
constexpr size_t kBackwardArguments = kBackwardOptions + kAlignOptionCount;

ValuesRef options_of(ValuesRef arguments) {
  return arguments.slice(arguments.size() - kAlignOptionCount);
}

// The arguments of `_roi_align_backward` but for grad, and then the features if the boxes need
// them.
Values save_align(ValuesRef arguments, const Tensors&, const Needs& needs) {
  const Tensors features = arguments[0].toTensorVector();
  std::vector<c10::SymInt> sizes;
  std::vector<int64_t> dtypes;
  c10::List<bool> channels_last;
  for (const Tensor& map : features) {
    sizes.insert(sizes.end(), {map.sym_size(2), map.sym_size(3)});
    dtypes.push_back(int64_t(map.scalar_type()));
    channels_last.push_back(is_channels_last(map));
  }
  Values saved{arguments[1], features[0].sym_size(0), sizes, dtypes, channels_last};
  for (const c10::IValue& option : options_of(arguments)) saved.push_back(option);
  if (needs.back()) saved.insert(saved.end(), features.begin(), features.end());
  return saved;
}

Tensors align_gradients(ValuesRef saved, const Tensors& grads, const Needs& needs) {
  const ValuesRef backward_arguments = saved.slice(0, kBackwardArguments - 1);
  Tensors results(needs.size() - 1);
  if (std::find(needs.begin(), needs.end() - 1, true) != needs.end() - 1) {
    results = TORCHROI_OP(_roi_align_backward)({grads[0]}, backward_arguments);
  }
  results.emplace_back();
  if (!needs.back()) return results;
  const Tensors features = tensors_in(saved.slice(backward_arguments.size()));
  results.back() = TORCHROI_OP(_roi_align_box_backward)({features, saved[0], grads[0]},
                                                        options_of(backward_arguments))[0];
  return results;
}

Tensors align_tangent(ValuesRef arguments, const Tensors&, const Tensors& tangents) {
  Tensors changes = arguments[0].toTensorVector();
  const auto is_defined = [](const Tensor& tangent) { return tangent.defined(); };
  Tensor result;
  if (std::any_of(tangents.begin(), tangents.end() - 1, is_defined)) {
    for (size_t i = 0; i < changes.size(); ++i)
      changes[i] = tangents[i].defined() ? tangents[i] : at::zeros_like(changes[i]);
    result = TORCHROI_OP(_roi_align)({changes}, arguments.slice(1))[0];
  }
  if (!tangents.back().defined()) return {result};
  const Tensor moved = TORCHROI_OP(_roi_align_box_tangent)(
      {arguments[0], arguments[1], tangents.back()}, arguments.slice(2))[0];
  return {result.defined() ? result.add(moved) : moved};
}

Tensors align_backward_gradients(ValuesRef saved, const Tensors& grads, const Needs& needs) {
  const Tensor& grad = saved[0].toTensor();
  const std::vector<c10::SymInt> sizes = saved[kSizes].toSymIntVector();
  Tensors maps = grads;
  for (size_t i = 0; i < maps.size(); ++i) {
    if (maps[i].defined()) continue;
    maps[i] = at::zeros_symint(
        {saved[kImages].toSymInt(), grad.sym_size(1), sizes[2 * i], sizes[2 * i + 1]},
        grad.options().dtype(at::ScalarType(saved[kDtypes].toIntVector()[i])));
  }
  Tensors results(2);
  if (needs[0])
    results[0] =
        TORCHROI_OP(_roi_align)({maps, saved[1], grad.scalar_type()}, options_of(saved))[0];
  if (needs[1])
    results[1] = TORCHROI_OP(_roi_align_box_backward)({maps, saved[1], grad}, options_of(saved))[0];
  return results;
}

Tensors align_backward_tangents(ValuesRef arguments, const Tensors&, const Tensors& tangents) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !tangents[1].defined(), arguments.back().toStringView(),
      ": the features' gradient has no forward-mode derivative by the boxes");
  return TORCHROI_OP(_roi_align_backward)({tangents[0]}, arguments.slice(1));
}

}  // namespace

const Derivative kAlignDerivative{"RoiAlignBackward", save_align, align_gradients, align_tangent};
const Derivative kAlignBackwardDerivative{"RoiAlignBackwardBackward", save_arguments,
                                          align_backward_gradients, align_backward_tangents};

}  // namespace torchroi
