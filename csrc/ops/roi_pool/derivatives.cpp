// Derivatives of RoIPool. With the maxima's places held fixed, it reads the features there, and its
// backward adds to them there, so the two are each other's derivatives.
#include "ops/roi_pool/derivatives.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "core/registration.h"
#include "ops/roi/call.h"

namespace torchroi::roi_pool_op {
namespace {

// Reads a map where the maxima were. This is the forward's tangent and the backward's gradient.
Tensor gather(const Tensor& map, const Tensor& rois, const Tensor& argmax) {
  const Tensor channels = at::arange(map.sym_size(1), argmax.options().dtype(at::kLong));
  const Tensor planes =
      rois.detach().narrow(1, 0, 1).to(at::kLong).mul(map.sym_size(1)).add(channels);
  const Tensor indices = planes.mul(map.sym_size(2) * map.sym_size(3))
                             .unsqueeze(2)
                             .unsqueeze(3)
                             .add(argmax.clamp_min(0));
  const Tensor values = select_rows(map.reshape_symint({map.sym_numel()}),
                                    indices.reshape_symint({indices.sym_numel()}));
  return at::where(argmax.ge(0), values.reshape_symint(argmax.sym_sizes()), 0);
}

// The output is constant in the boxes almost everywhere.
Arguments box_gradient(const Arguments& saved, const Needs& needs) {
  return {{"rois", needs("rois") ? at::zeros_like(saved.tensor("rois")) : Tensor()}};
}

Arguments save(const Arguments& arguments, const Tensors& outputs, const Needs&) {
  const Tensor input = arguments.tensor("input");
  return arguments.with({{"input", {}},
                         {"argmax", outputs[1]},
                         {"images", input.sym_size(0)},
                         {"height", input.sym_size(2)},
                         {"width", input.sym_size(3)},
                         {"channels_last", is_channels_last(input)}});
}

Arguments gradients(const Arguments& saved, const Tensors& grads, const Needs& needs) {
  Arguments results = box_gradient(saved, needs);
  if (!needs("input")) return results;
  results.set("input",
              TORCHROI_OP(_roi_pool_backward).call_by_name(saved.with({{"grad", grads[0]}}))[0]);
  return results;
}

Tensors tangent(const Arguments& arguments, const Tensors& outputs, const Arguments& tangents) {
  if (!tangents.tensor("input").defined()) return {at::zeros_like(outputs[0])};
  return {gather(tangents.tensor("input"), arguments.tensor("rois"), outputs[1])};
}

Arguments save_places(const Arguments& arguments, const Tensors&, const Needs&) {
  return arguments.with({{"grad", {}}});
}

Arguments backward_gradients(const Arguments& saved, const Tensors& grads, const Needs& needs) {
  Arguments results = box_gradient(saved, needs);
  if (needs("grad"))
    results.set("grad", gather(grads[0], saved.tensor("rois"), saved.tensor("argmax")));
  return results;
}

Tensors backward_tangent(const Arguments& arguments, const Tensors& outputs,
                         const Arguments& tangents) {
  if (!tangents.tensor("grad").defined()) return {at::zeros_like(outputs[0])};
  return TORCHROI_OP(_roi_pool_backward).call_by_name(arguments.with({{"grad", tangents["grad"]}}));
}

}  // namespace

const Derivative kDerivative{"RoiPoolBackward", save, gradients, tangent};
const Derivative kBackwardDerivative{"RoiPoolBackwardBackward", save_places, backward_gradients,
                                     backward_tangent};

}  // namespace torchroi::roi_pool_op
