// Derivatives of soft-NMS's scores, with the picks held fixed. A pick's score is its first score
// times a factor for each earlier pick, so these work on picks-by-picks matrices.
#include <ATen/TensorOperators.h>
#include <ATen/ops/exp.h>
#include <ATen/ops/where.h>

#include "core/launch.h"
#include "geometry/selection.h"
#include "ops/iou/derivatives.h"

namespace torchroi {
namespace {

using Needs = Derivative::Needs;

enum {
  kBoxes,
  kScores,
  kIouThreshold,
  kMethod,
  kSigma,
  kScoreThreshold,
  kGroups,
  kMaxOutput,
  kKeep,
  kDType
};

Values save(ValuesRef arguments, const Tensors& outputs, const Needs&) {
  Values saved = arguments.vec();
  saved.insert(saved.end(), {outputs[0], outputs[1].scalar_type()});
  return saved;
}

struct Picks {
  const Tensor& keep;
  at::ScalarType dtype;
  Values iou_arguments;
  Tensor by_score;  // each decayed score's derivative by its first score
  Tensor by_iou;    // and by its IoU with each other pick

  explicit Picks(ValuesRef saved)
      : keep(saved[kKeep].toTensor()), dtype(saved[kDType].toScalarType()) {
    Tensor boxes = pick(saved[kBoxes].toTensor());
    // A non-finite box decays nothing, and must not spread NaN.
    boxes = at::where(boxes.isfinite().all(1, /*keepdim=*/true), boxes, 0);
    iou_arguments = {boxes, boxes, "iou", 0.0};
    const Tensor ious = TORCHROI_OP(_box_iou)(iou_arguments)[0];
    const Decay<double> decay({saved[kMethod].toStringView() == "gaussian",
                               saved[kIouThreshold].toDouble(), saved[kSigma].toDouble()});
    Tensor applies = (ious > decay.onset).tril(-1);
    if (saved[kGroups].isTensor()) {
      const Tensor groups = saved[kGroups].toTensor().index_select(0, keep);
      applies = applies & (groups.unsqueeze(0) == groups.unsqueeze(1));
    }
    by_score = at::where(applies, decay.factor(ious), 1).prod(1);
    const Tensor decayed = by_score * pick(saved[kScores].toTensor());
    // An IoU of 1 is at its peak, where the linear factor's logarithm has no slope to offer.
    applies = applies & (ious < 1);
    by_iou =
        at::where(applies, decay.log_slope(at::where(applies, ious, 0)) * decayed.unsqueeze(1), 0);
  }

  Tensor pick(const Tensor& values) const { return converted(values, dtype).index_select(0, keep); }

  Tensor put_back(const Tensor& picked, const c10::IValue& like) const {
    return picked.new_zeros_symint(like.toTensor().sym_sizes()).index_add(0, keep, picked);
  }
};

Tensors gradients(ValuesRef saved, const Tensors& grads, const Needs& needs) {
  const Picks picks(saved);
  Tensors results(needs.size());
  if (needs[kBoxes]) {
    const Tensors sides =
        TORCHROI_OP(_box_iou_backward)({picks.by_iou * grads[0].unsqueeze(1)}, picks.iou_arguments);
    results[kBoxes] = picks.put_back(sides[0] + sides[1], saved[kBoxes]);
  }
  if (needs[kScores]) results[kScores] = picks.put_back(picks.by_score * grads[0], saved[kScores]);
  return results;
}

Tensors tangent(ValuesRef arguments, const Tensors& outputs, const Tensors& tangents) {
  const Values saved = save(arguments, outputs, {});
  const Picks picks(saved);
  Tensor result = picks.by_score.new_zeros_symint(picks.by_score.sym_sizes());
  if (tangents[kScores].defined()) result = picks.by_score * picks.pick(tangents[kScores]);
  if (!tangents[kBoxes].defined()) return {result};
  const Tensor moves = picks.pick(tangents[kBoxes]);
  return {
      result +
      (picks.by_iou * kIouDerivative.forward(picks.iou_arguments, {}, {moves, moves})[0]).sum(1)};
}

}  // namespace

const Derivative kSoftNmsDerivative{"SoftNmsBackward", save, gradients, tangent};

}  // namespace torchroi
