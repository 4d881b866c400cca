// Staging: one block of a map's channels is transposed into a ring buffer of rows, so that each
// pixel's channels lie side by side. RoIs come in order of their top rows, so the ring need only be
// as tall as the tallest, and each row is transposed once and pooled while it is in the cache.
//
//      map              ring of 4 rows
//   3  . . . . .
//   4  . A A . .   ->   0: row 4     Row y goes to slot y % 4. RoI B needs row 8, which
//   5  . A A B B   ->   1: row 5     replaces row 4. By then A is done, and no later
//   6  . A A B B   ->   2: row 6     RoI starts above B.
//   7  . . . B B   ->   3: row 7
//   8  . . . B B
#pragma once

#include "cpu/roi/touched.h"

namespace torchroi {
namespace {

// What the vector loops read: a block of channels, side by side in each pixel, in a ring or a map.
template <class S>
struct Window {
  static constexpr int kNoWrap = -1;

  const S* origin;
  int64_t row_stride, pixel_stride;
  int row_mask;

  TORCHROI_INLINE const S* row(int y) const { return origin + (y & row_mask) * row_stride; }
};

// Bounds each thread's memory.
constexpr int64_t kMostRingBytes = 12 << 20;

// A power of two, so that a mask finds a row's slot.
inline int ring_rows_for(const Footprint& footprint) {
  return 1 << bit_length(maximum(footprint.rows.size(), 1) - 1);
}

// What to stage for some RoIs of one map. It is the same for every block of channels.
template <class T>
struct Staging {
  TouchedPixels<T> touched;
  int ring_rows = 1;

  template <class Plan>
  Staging(const Plan& plan, Rois rois, const FeatureMap& map, Scratch<int>& scratch) {
    touched.find(plan, rois, {0, map.height}, map.width, scratch);
    for (const uint32_t roi : rois) {
      ring_rows = maximum(ring_rows, ring_rows_for(plan.order.footprint(roi)));
    }
  }
};

template <class T>
class RowRing {
 public:
  RowRing(const Staging<T>& staging, const FeatureMap& map, int64_t image, Channels block,
          Scratch<Vec<T>>& memory)
      : runs_(staging.touched.runs),
        map_(map),
        image_(image),
        block_(block),
        row_mask_(staging.ring_rows - 1),
        pixel_vectors_(vectors_for<T>(block.count)),
        // An odd length keeps the rows of one column out of each other's cache sets.
        row_vectors_((staging.touched.columns.size() | 1) * pixel_vectors_),
        origin_(memory.reserve(minimum(staging.ring_rows, map.height) * row_vectors_) -
                staging.touched.columns.begin * pixel_vectors_) {}

  // Stages the rows above `end` that have not been staged yet.
  void advance_to(int end) {
    for (; next_run_ < runs_.size() && runs_[next_run_].row < end; ++next_run_) {
      const auto [row, columns] = runs_[next_run_];
      load_columns<T>(map_matrix(map_, image_, block_, row, columns.begin, columns.size()),
                      origin_ + (row & row_mask_) * row_vectors_ + columns.begin * pixel_vectors_);
    }
  }

  Window<T> window() const {
    return {reinterpret_cast<const T*>(origin_), row_vectors_ * kLanes<T>,
            pixel_vectors_ * kLanes<T>, row_mask_};
  }

 private:
  const std::vector<typename TouchedPixels<T>::Run>& runs_;
  const FeatureMap& map_;
  const int64_t image_;
  const Channels block_;
  const int row_mask_;
  const int64_t pixel_vectors_, row_vectors_;
  Vec<T>* const origin_;  // where column 0 of slot 0 would be
  size_t next_run_ = 0;
};

}  // namespace
}  // namespace torchroi
