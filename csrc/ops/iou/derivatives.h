// What the IoU ops share with their derivatives.
#pragma once

#include "core/autograd.h"
#include "ops/iou/problem.h"

namespace torchroi::iou_op {

IouKind parse_kind(std::string_view op, std::string_view kind);

// Of `_box_iou` and of `_box_iou_backward`.
extern const Derivative kDerivative, kBackwardDerivative;

}  // namespace torchroi::iou_op
