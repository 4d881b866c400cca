// Derivatives of RoIAlign. It is linear in the features, so its forward and its backward are each
// other's derivatives.
#include "ops/roi_align/derivatives.h"

#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "core/registration.h"
#include "ops/roi/call.h"

namespace torchroi::roi_align_op {
namespace {

// The features' gradient needs only their description, so they are kept only for the boxes'.
Arguments save(const Arguments& arguments, const Tensors&, const Needs& needs) {
  const Tensors features = arguments.tensors("features");
  std::vector<c10::SymInt> sizes;
  std::vector<int64_t> dtypes;
  c10::List<bool> channels_last;
  for (const Tensor& map : features) {
    sizes.insert(sizes.end(), {map.sym_size(2), map.sym_size(3)});
    dtypes.push_back(int64_t(map.scalar_type()));
    channels_last.push_back(is_channels_last(map));
  }
  Arguments saved = arguments.with({{"images", features[0].sym_size(0)},
                                    {"sizes", sizes},
                                    {"dtypes", dtypes},
                                    {"channels_last", channels_last}});
  if (!needs("rois")) saved.set("features", {});
  return saved;
}

Arguments gradients(const Arguments& saved, const Tensors& grads, const Needs& needs) {
  const Arguments given = saved.with({{"grad", grads[0]}});
  Arguments results;
  if (needs("features"))
    results.set("features", TORCHROI_OP(_roi_align_backward).call_by_name(given));
  if (needs("rois"))
    results.set("rois", TORCHROI_OP(_roi_align_box_backward).call_by_name(given)[0]);
  return results;
}

Tensors tangent(const Arguments& arguments, const Tensors&, const Arguments& tangents) {
  Tensor result;
  if (Tensors changes = tangents.tensors("features"); any_defined(changes)) {
    const Tensors features = arguments.tensors("features");
    for (size_t level = 0; level < changes.size(); ++level) {
      if (!changes[level].defined()) changes[level] = at::zeros_like(features[level]);
    }
    result = TORCHROI_OP(_roi_align).call_by_name(arguments.with({{"features", changes}}))[0];
  }
  const Tensor moves = tangents.tensor("rois");
  if (!moves.defined()) return {result};
  const Tensor moved =
      TORCHROI_OP(_roi_align_box_tangent).call_by_name(arguments.with({{"tangent", moves}}))[0];
  return {result.defined() ? result.add(moved) : moved};
}

Arguments backward_gradients(const Arguments& saved, const Tensors& grads, const Needs& needs) {
  const Tensor grad = saved.tensor("grad");
  const std::vector<c10::SymInt> sizes = saved["sizes"].toSymIntVector();
  Tensors maps = grads;
  for (size_t level = 0; level < maps.size(); ++level) {
    if (maps[level].defined()) continue;
    maps[level] = at::zeros_symint(
        {saved["images"].toSymInt(), grad.sym_size(1), sizes[2 * level], sizes[2 * level + 1]},
        grad.options().dtype(at::ScalarType(saved["dtypes"].toIntVector()[level])));
  }
  const Arguments given = saved.with({{"features", maps}, {"dtype", grad.scalar_type()}});
  Arguments results;
  if (needs("grad")) results.set("grad", TORCHROI_OP(_roi_align).call_by_name(given)[0]);
  if (needs("rois"))
    results.set("rois", TORCHROI_OP(_roi_align_box_backward).call_by_name(given)[0]);
  return results;
}

Tensors backward_tangents(const Arguments& arguments, const Tensors&, const Arguments& tangents) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !tangents.tensor("rois").defined(), arguments["op"].toStringView(),
      ": the features' gradient has no forward-mode derivative by the boxes");
  return TORCHROI_OP(_roi_align_backward)
      .call_by_name(arguments.with({{"grad", tangents["grad"]}}));
}

}  // namespace

const Derivative kDerivative{"RoiAlignBackward", save, gradients, tangent};
const Derivative kBackwardDerivative{"RoiAlignBackwardBackward", save_arguments, backward_gradients,
                                     backward_tangents};

}  // namespace torchroi::roi_align_op
