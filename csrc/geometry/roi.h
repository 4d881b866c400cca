// Reading a RoI: its image, its pyramid level and its place on that level's map.
#pragma once

#include "geometry/arithmetic.h"
#include "ops/roi/problem.h"

namespace torchroi {
namespace {

template <class T>
struct Roi {
  int64_t image;  // -1 if the index names no image
  int level;
  bool finite;
  T x1, y1, x2, y2;  // scaled; zeros unless finite
};

template <class T>
TORCHROI_INLINE int64_t read_image_index(const RoiProblem& problem, int64_t roi) {
  const T index = static_cast<const T*>(problem.rois)[5 * roi];
  return index >= 0 && index < T(problem.images) && index == T(int(index)) ? int(index) : -1;
}

// The level with the highest min_area that a box reaches, and the first of several such.
template <class T>
TORCHROI_INLINE int level_for(const RoiProblem& problem, T width, T height) {
  const T product = width * height;
  const double area = product > 0 ? product : 0;
  int level = 0;
  double reached = -1;
  for (int candidate = 0; candidate < problem.level_count; ++candidate) {
    const double min_area = problem.levels[candidate].min_area;
    if (area >= min_area && min_area > reached) {
      level = candidate;
      reached = min_area;
    }
  }
  return level;
}

template <class T>
TORCHROI_INLINE Roi<T> read_roi(const RoiProblem& problem, int64_t index) {
  const T* row = static_cast<const T*>(problem.rois) + 5 * index;
  const int level = level_for(problem, row[3] - row[1], row[4] - row[2]);
  const T scale = T(problem.levels[level].scale);
  Roi<T> roi{read_image_index<T>(problem, index),
             level,
             true,
             row[1] * scale,
             row[2] * scale,
             row[3] * scale,
             row[4] * scale};
  if (is_finite(roi.x2 - roi.x1) && is_finite(roi.y2 - roi.y1)) return roi;
  return {roi.image, level, false, 0, 0, 0, 0};
}

// A bin's weight on one row or one column.
template <class T>
struct alignas(2 * sizeof(T)) Tap {
  int index;
  T weight;
};

// Holds every pixel that a RoI reads.
struct Footprint {
  int64_t image;
  int level;
  Span rows, columns;

  TORCHROI_INLINE bool empty() const { return rows.empty() || columns.empty(); }
};

// `Axis` is the pooling rule along one axis: SampledAxis or BinnedAxis.
template <class T, class Axis>
struct PlacedRoi {
  Roi<T> roi;
  Axis y, x;

  TORCHROI_INLINE Footprint footprint() const {
    if (!roi.finite) return {roi.image, roi.level, {0, 0}, {0, 0}};
    return {roi.image, roi.level, y.reach(), x.reach()};
  }
};

}  // namespace
}  // namespace torchroi
