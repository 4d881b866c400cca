#pragma once

#include "core/autograd.h"

namespace torchroi::roi_align_op {

// Of `_roi_align` and of `_roi_align_backward`.
extern const Derivative kDerivative, kBackwardDerivative;

}  // namespace torchroi::roi_align_op
