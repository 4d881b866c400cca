// What the ops hand to the kernels: validated sizes and raw pointers, with no torch types.
// A `void*` without a DType points to contiguous values of the kernel's arithmetic type.
#pragma once

#include <cstdint>

namespace torchroi {

enum class DType { Float32, Float64, Float16, BFloat16, UInt8, Int32, Int64 };

constexpr int kMaxLevels = 8;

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

enum class IouKind { Plain, Generalized, Distance, Complete };

struct IouProblem {
  const void* boxes1;  // [batch, rows, 4]
  const void* boxes2;  // [batch, columns, 4]
  int64_t batch, rows, columns;
  IouKind kind;
  double eps;
  void* output;  // [batch, rows, columns]
};

struct IouBackwardProblem {
  IouProblem forward;
  const void* grad;
  int64_t batch_stride, row_stride, column_stride;
  void* grad1;
  void* grad2;
};

struct MatchProblem {
  const void* truths;  // [batch, truth_count, 4]
  const void* boxes;   // [batch, box_count, 4]
  int64_t batch, truth_count, box_count;
  double high_threshold, low_threshold;
  bool allow_low_quality;
  int64_t* matches;
  void* ious;
};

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

enum class MovingAxis { None, X, Y };

struct RoiAlignProblem : RoiProblem {
  int sampling_ratio;
  bool aligned;
  // Forward only. With a moving axis, the result is the output's derivative as the boxes' edges on
  // that axis move at `velocities` [roi_count, 4].
  MovingAxis moving_axis;
  const void* velocities;
  // Forward only. If set, `pooled` is read, and its dot product with each channel of the result is
  // written here [roi_count, channels].
  void* dots;
};

struct RoiPoolProblem : RoiProblem {
  int32_t* argmax;  // contiguous; row * width + column, or -1; may be null going forward
};

struct PasteProblem {
  const void* masks;  // [count, mask_height, mask_width]
  const void* boxes;
  int64_t count;
  int mask_height, mask_width, height, width;
  bool aligned;
  double threshold;
  void* output;        // already holds the background
  DType output_dtype;  // UInt8 asks for `probability >= threshold`
};

}  // namespace torchroi
