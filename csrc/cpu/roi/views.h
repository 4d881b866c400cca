// What all pooling kernels share: blocks of channels, and matrix views of their tensors.
// docs/cpu-pooling.md defines the words used in this folder.
#pragma once

#include "cpu/support/matrix.h"
#include "cpu/support/tasks.h"
#include "geometry/roi.h"

namespace torchroi {
namespace {

// Part of an array that something else owns.
template <class Item>
struct Slice {
  const Item* first;
  const Item* last;

  TORCHROI_INLINE const Item* begin() const { return first; }
  TORCHROI_INLINE const Item* end() const { return last; }
  TORCHROI_INLINE int64_t size() const { return last - first; }
  TORCHROI_INLINE bool empty() const { return first == last; }
  TORCHROI_INLINE const Item& operator[](int64_t index) const { return first[index]; }
  // Up to `most` items from `offset` on.
  TORCHROI_INLINE Slice part(int64_t offset, int64_t most) const {
    return {first + offset, first + minimum(offset + most, size())};
  }
};

struct Channels {
  int64_t first, count;

  // Up to `most` channels from `offset` on.
  TORCHROI_INLINE Channels part(int64_t offset, int64_t most) const {
    return {first + offset, minimum(most, count - offset)};
  }
};

// A block is the channels that the vector loops take at once. It fills up to this many vectors.
constexpr int kBlockVectors = 2;
template <class T>
constexpr int kBlockChannels = kBlockVectors * kLanes<T>;

// The bytes of one pixel in the widest block of this many channels.
template <class T>
int64_t block_bytes(int64_t channels) {
  return kVectorBytes * minimum(kBlockVectors, vectors_for<T>(channels));
}

// Calls `visitor` with the number of vectors in `block` as a constant.
template <class T, class Visitor>
TORCHROI_INLINE void visit_block_vectors(Channels block, const Visitor& visitor) {
  if (block.count <= kLanes<T>) return visitor(std::integral_constant<int, 1>{});
  visitor(std::integral_constant<int, kBlockVectors>{});
}

// Tasks differ in length, so several for each thread even out the load.
constexpr int kTasksPerThread = 4;

inline int64_t bin_count(const RoiProblem& problem) {
  return int64_t(problem.bin_rows) * problem.bin_columns;
}

// The bin rows to handle at once, so that their vectors stay in the first-level cache.
inline int bin_rows_per_step(const RoiProblem& problem) {
  constexpr int kBinsPerStep = 256;
  return clamp(kBinsPerStep / problem.bin_columns, 1, problem.bin_rows);
}

const Route kStreamedRoute("cpu_roi_streamed");

// Whether to write a tensor of this size past the cache.
inline bool is_streamed(int64_t bytes) {
  return kStreamedRoute.taken_if(bytes >= kStreamedBytes);
}

// Some channels by the bins of some bin rows.
inline Matrix pooled_matrix(const RoiProblem& problem, const Pooled& pooled, int64_t roi,
                            Channels channels, Span bin_rows) {
  const int64_t offset = roi * pooled.roi_stride + channels.first * pooled.channel_stride +
                         int64_t(bin_rows.begin) * problem.bin_columns * pooled.bin_stride;
  const int64_t bytes = problem.roi_count * pooled.roi_stride * element_bytes(pooled.dtype);
  return {.data = advance(pooled.data, pooled.dtype, offset),
          .dtype = pooled.dtype,
          .rows = channels.count,
          .columns = int64_t(bin_rows.size()) * problem.bin_columns,
          .row_stride = pooled.channel_stride,
          .column_stride = pooled.bin_stride,
          .streamed = bin_rows.size() == problem.bin_rows && is_streamed(bytes)};
}

inline void* pixel_address(const FeatureMap& map, int64_t image, int64_t channel, int y,
                           int64_t x) {
  return advance(map.data, map.dtype,
                 image * map.image_stride + channel * map.channel_stride + y * map.row_stride +
                     x * map.column_stride);
}

// Some channels by the `pixels` from (y, x) on. Only in a gradient may those run past a row's end.
inline Matrix map_matrix(const FeatureMap& map, int64_t image, Channels channels, int y, int64_t x,
                         int64_t pixels) {
  return {.data = pixel_address(map, image, channels.first, y, x),
          .dtype = map.dtype,
          .rows = channels.count,
          .columns = pixels,
          .row_stride = map.channel_stride,
          .column_stride = map.column_stride};
}

// Kernels call this before they start threads, so that the error always names the first bad index.
template <class T>
void check_image_indices(const RoiProblem& problem) {
  for (int64_t roi = 0; roi < problem.roi_count; ++roi) {
    if (read_image_index<T>(problem, roi) >= 0) continue;
    std::ostringstream message;
    message << problem.index_name << "[" << roi << "] must be a whole number in [0, "
            << problem.images << "), got " << static_cast<const T*>(problem.rois)[5 * roi];
    throw std::out_of_range(message.str());
  }
}

}  // namespace
}  // namespace torchroi
