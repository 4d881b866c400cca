// What the hard NMS kernels are given.
#pragma once

#include "core/kernel.h"

namespace torchroi {

struct NmsProblem {
  const void* boxes;      // [images, count, 4]
  const void* scores;     // [images, count]
  DType score_dtype;      // Float32, Float64 or Int64
  const bool* eligible;   // null if every box takes part
  const int64_t* groups;  // null for a single group
  int64_t images, count, max_output;
  double iou_threshold;
  int64_t* keep;        // [images, max_output], padded with -1
  int64_t* keep_count;  // [images]
};

}  // namespace torchroi
