// Derivatives of soft-NMS's scores, with the picks held fixed. A pick's score is its first score
// times a factor for each earlier pick, so these work on picks-by-picks matrices.
#include "ops/soft_nms/derivatives.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/exp.h>
#include <ATen/ops/where.h>

#include "core/registration.h"
#include "geometry/selection.h"
#include "ops/iou/derivatives.h"
#include "ops/nms/selection.h"

namespace torchroi::soft_nms_op {
namespace {

Arguments save(const Arguments& arguments, const Tensors& outputs, const Needs&) {
  return arguments.with({{"keep", outputs[0]}});
}

struct Picks {
  Tensor keep;
  IouTypes types;
  Arguments iou_arguments;
  Tensor decays;    // whether the pick in a column decayed the one in a row
  Tensor by_score;  // each decayed score's derivative by its first score
  Tensor by_iou;    // and, where `decays`, by its IoU with the other pick

  explicit Picks(const Arguments& saved)
      : keep(saved.tensor("keep")),
        types(types_for(saved.tensor("boxes"), saved.tensor("scores"))) {
    Tensor boxes = pick(saved.tensor("boxes"));
    // A non-finite box decays nothing, and must not spread NaN.
    boxes = at::where(boxes.isfinite().all(1, /*keepdim=*/true), boxes, 0);
    iou_arguments = {{"boxes1", boxes}, {"boxes2", boxes}, {"kind", "iou"}, {"eps", 0.0}};
    const Tensor ious = TORCHROI_OP(_box_iou).call_by_name(iou_arguments)[0];
    const bool gaussian = lower_case(saved["method"].toStringView()) == "gaussian";
    const Decay<double> decay({gaussian, 0, saved["sigma"].toDouble()});
    const at::Scalar onset = gaussian ? at::Scalar(0) : saved["iou_threshold"].toScalar();
    decays = (converted(ious, types.result) > onset).tril(-1);
    if (saved.tensor("idxs").defined()) {
      const Tensor groups = group_ids(saved.tensor("idxs")).index_select(0, keep);
      decays = decays & (groups.unsqueeze(0) == groups.unsqueeze(1));
    }
    by_score = at::where(decays, decay.factor(ious), 1).prod(1);
    const Tensor decayed = by_score * pick(saved.tensor("scores"));
    // An IoU of 1 is at its peak, where the linear factor's logarithm has no slope to offer.
    decays = decays & (ious < 1);
    by_iou = decay.log_slope(where_decayed(ious)) * where_decayed(decayed.unsqueeze(1));
  }

  // Selecting, where a product with 0 would let one NaN reach every pair of its row or column.
  Tensor where_decayed(const Tensor& values) const { return at::where(decays, values, 0); }

  Tensor pick(const Tensor& values) const {
    return converted(values, types.arithmetic).index_select(0, keep);
  }

  Tensor put_back(const Tensor& picked, const Tensor& like) const {
    return picked.new_zeros_symint(like.sym_sizes()).index_add(0, keep, picked);
  }
};

Arguments gradients(const Arguments& saved, const Tensors& grads, const Needs& needs) {
  const Picks picks(saved);
  Arguments results;
  if (needs("boxes")) {
    const Tensor by_pair = picks.by_iou * picks.where_decayed(grads[0].unsqueeze(1));
    const Tensors sides =
        TORCHROI_OP(_box_iou_backward).call_by_name(picks.iou_arguments.with({{"grad", by_pair}}));
    results.set("boxes", picks.put_back(sides[0] + sides[1], saved.tensor("boxes")));
  }
  if (needs("scores")) {
    results.set("scores", picks.put_back(picks.by_score * grads[0], saved.tensor("scores")));
  }
  return results;
}

Tensors tangent(const Arguments& arguments, const Tensors& outputs, const Arguments& tangents) {
  const Picks picks(save(arguments, outputs, {}));
  Tensor result = picks.by_score.new_zeros_symint(picks.by_score.sym_sizes());
  if (tangents.tensor("scores").defined()) {
    result = picks.by_score * picks.pick(tangents.tensor("scores"));
  }
  if (tangents.tensor("boxes").defined()) {
    const Tensor moves = picks.pick(tangents.tensor("boxes"));
    const Tensor changes = iou_op::kDerivative.forward(picks.iou_arguments, {},
                                                       {{"boxes1", moves}, {"boxes2", moves}})[0];
    result = result + (picks.by_iou * picks.where_decayed(changes)).sum(1);
  }
  return {converted(result, picks.types.result)};
}

}  // namespace

const Derivative kDerivative{"SoftNmsBackward", save, gradients, tangent};

}  // namespace torchroi::soft_nms_op
