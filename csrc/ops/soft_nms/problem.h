// What the soft-NMS kernels are given.
#pragma once

#include "core/kernel.h"

namespace torchroi {

struct DecayRule {
  bool gaussian;
  double iou_threshold, sigma;
};

struct SoftNmsProblem {
  const void* boxes;
  const void* scores;
  const int64_t* groups;
  int64_t count, max_output;
  DecayRule decay;
  double score_threshold;
  int64_t* keep;
  void* keep_scores;
  int64_t* keep_count;
};

}  // namespace torchroi
