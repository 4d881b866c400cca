// What every pooling kernel is given: feature maps, RoIs and the pooled tensor.
#pragma once

#include "core/kernel.h"

namespace torchroi {

constexpr int kMaxLevels = 8;

// One level of a feature pyramid, or its gradient. Strides count elements.
struct FeatureMap {
  void* data;
  DType dtype;
  int height, width;
  int64_t image_stride, channel_stride, row_stride, column_stride;
  double scale;
  double min_area;  // A box goes to the level with the highest min_area that its area reaches.
};

// A [rois, channels, bins] tensor.
struct Pooled {
  void* data;
  DType dtype;
  int64_t roi_stride, channel_stride, bin_stride;
};

// Forward kernels read `levels` and write `pooled`; backward kernels go the other way.
struct RoiProblem {
  FeatureMap levels[kMaxLevels];
  int level_count;
  int64_t images, channels;
  const void* rois;  // [roi_count, 5]
  int64_t roi_count;
  const char* index_name;  // what to call the first column in an error
  int bin_rows, bin_columns;
  Pooled pooled;
};

}  // namespace torchroi
