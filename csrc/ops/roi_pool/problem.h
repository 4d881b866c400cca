// What the RoIPool kernels are given.
#pragma once

#include "ops/roi/problem.h"

namespace torchroi {

struct RoiPoolProblem : RoiProblem {
  int32_t* argmax;  // contiguous; row * width + column, or -1; may be null going forward
};

struct RoiPoolBackwardProblem : RoiPoolProblem {};

}  // namespace torchroi
