// What the matching kernels are given.
#pragma once

#include "core/kernel.h"

namespace torchroi {

struct MatchProblem {
  const void* truths;  // [batch, truth_count, 4]
  const void* boxes;   // [batch, box_count, 4]
  int64_t batch, truth_count, box_count;
  double high_threshold, low_threshold;
  bool allow_low_quality;
  bool round_to_float32;  // each IoU, before it is compared; set for int32 and int64 boxes
  int64_t* matches;
  void* ious;
};

}  // namespace torchroi
