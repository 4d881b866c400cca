// What the RoIAlign kernels are given.
#pragma once

#include "ops/roi/problem.h"

namespace torchroi {

enum class MovingAxis { None, X, Y };

struct RoiAlignProblem : RoiProblem {
  int sampling_ratio;
  bool aligned;
  // Forward only, for mask targets: a result that only rounding can have lifted above 1 becomes 1.
  bool cap_at_one;
  // Forward only. With a moving axis, the result is the output's derivative as the boxes' edges on
  // that axis move at `velocities` [roi_count, 4].
  MovingAxis moving_axis;
  const void* velocities;
  // Forward only. If set, `pooled` is read, and its dot product with each channel of the result is
  // written here [roi_count, channels].
  void* dots;
};

struct RoiAlignBackwardProblem : RoiAlignProblem {};

}  // namespace torchroi
