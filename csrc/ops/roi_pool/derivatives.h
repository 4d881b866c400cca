#pragma once

#include "core/autograd.h"

namespace torchroi::roi_pool_op {

// Of `_roi_pool_with_argmax` and of `_roi_pool_backward`.
extern const Derivative kDerivative, kBackwardDerivative;

}  // namespace torchroi::roi_pool_op
