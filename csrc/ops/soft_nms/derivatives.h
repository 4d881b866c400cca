// What soft-NMS shares with its derivatives.
#pragma once

#include "core/autograd.h"
#include "core/tensors.h"

namespace torchroi::soft_nms_op {

// Scores are decayed in the type that IoUs are computed in, so they have a say in it.
inline IouTypes types_for(const Tensor& boxes, const Tensor& scores) {
  IouTypes types(boxes, scores);
  if (is_wide_integer(scores)) types.result = at::kDouble;
  return types;
}

extern const Derivative kDerivative;

}  // namespace torchroi::soft_nms_op
