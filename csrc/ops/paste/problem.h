// What the mask pasting kernels are given.
#pragma once

#include "core/kernel.h"

namespace torchroi {

struct PasteProblem {
  const void* masks;  // [count, mask_height, mask_width]
  const void* boxes;
  int64_t count;
  int mask_height, mask_width, height, width;
  bool aligned;
  double threshold;
  void* output;        // already holds zeros
  DType output_dtype;  // Bool asks for `probability >= threshold`
};

}  // namespace torchroi
