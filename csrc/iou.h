// What iou.cpp and iou_derivatives.cpp share.
#pragma once

#include "problems.h"
#include "registration.h"

namespace torchroi {

IouKind parse_iou_kind(std::string_view op, std::string_view kind);

extern const Derivative kIouDerivative, kIouBackwardDerivative;

}  // namespace torchroi
