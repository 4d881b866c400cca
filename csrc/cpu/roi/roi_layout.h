// What the forward and backward pooling kernels share: RoIs sorted by map, and views of tensors.
#pragma once

#include "cpu/support/matrix.h"
#include "cpu/support/sort.h"
#include "geometry/roi.h"

namespace torchroi {
namespace {

// The pooling loops work on blocks of channels that fill one or this many vectors.
constexpr int kBlockVectors = 2;
template <class T>
constexpr int kBlockChannels = kBlockVectors * kLanes<T>;

struct Channels {
  int64_t first, count;
};

template <class T, class Visitor>
TORCHROI_INLINE void visit_block_width(Channels channels, const Visitor& visitor) {
  if (channels.count <= kLanes<T>) return visitor(std::integral_constant<int, 1>{});
  visitor(std::integral_constant<int, kBlockVectors>{});
}

// The bin rows to handle at once, so that their vectors stay in the first-level cache.
inline int bin_rows_per_step(const RoiProblem& problem) {
  constexpr int kBinsPerStep = 256;
  return clamp(kBinsPerStep / problem.bin_columns, 1, problem.bin_rows);
}

inline int64_t bin_count(const RoiProblem& problem) {
  return int64_t(problem.bin_rows) * problem.bin_columns;
}

// Channels by bins.
inline Matrix pooled_matrix(const RoiProblem& problem, const Pooled& pooled, int64_t roi,
                            Channels channels, Span bin_rows) {
  const int64_t offset = roi * pooled.roi_stride + channels.first * pooled.channel_stride +
                         int64_t(bin_rows.begin) * problem.bin_columns * pooled.bin_stride;
  return {
      advance(pooled.data, pooled.dtype, offset),
      pooled.dtype,
      channels.count,
      int64_t(bin_rows.size()) * problem.bin_columns,
      pooled.channel_stride,
      pooled.bin_stride,
      bin_rows.size() == problem.bin_rows &&
          problem.roi_count * pooled.roi_stride * element_bytes(pooled.dtype) >= kStreamedBytes};
}

inline void* pixel_address(const FeatureMap& map, int64_t image, int64_t channel, int y, int x) {
  return advance(map.data, map.dtype,
                 image * map.image_stride + channel * map.channel_stride + y * map.row_stride +
                     x * map.column_stride);
}

// Channels by the pixels from (y, x) on.
inline Matrix map_matrix(const FeatureMap& map, int64_t image, Channels channels, int y, int x,
                         int64_t pixels) {
  return {pixel_address(map, image, channels.first, y, x),
          map.dtype,
          channels.count,
          pixels,
          map.channel_stride,
          map.column_stride};
}

template <class T>
[[noreturn]] void refuse_image_index(const RoiProblem& problem, int64_t roi) {
  std::ostringstream message;
  message << problem.index_name << "[" << roi << "] must be a whole number in [0, "
          << problem.images << "), got " << static_cast<const T*>(problem.rois)[5 * roi];
  throw std::out_of_range(message.str());
}

// Every RoI's footprint, and the RoIs in order of level, image and top row.
class RoiLayout {
 public:
  // `order[begin..end)` lie on one image of one level.
  struct Group {
    int level;
    int64_t image, begin, end;
  };

  explicit RoiLayout(const RoiProblem& problem) { footprints.reserve(problem.roi_count); }

  // Call this once `footprints` is filled.
  template <class T>
  void sort(const RoiProblem& problem) {
    const int64_t count = problem.roi_count;
    order.reserve(count);
    for (int64_t roi = 0; roi < count; ++roi) {
      order[roi] = roi;
      if (footprints[roi].image < 0) refuse_image_index<T>(problem, roi);
      if (footprints[roi].empty()) footprints[roi].rows = footprints[roi].columns = {0, 0};
    }
    const auto map_of = [&](uint32_t roi) {
      return footprints[roi].level * problem.images + footprints[roi].image;
    };
    int tallest = 0;
    for (int level = 0; level < problem.level_count; ++level)
      tallest = maximum(tallest, problem.levels[level].height);
    Sorter().sort_by(order.data(), count, [&](uint32_t roi) {
      return map_of(roi) * tallest + footprints[roi].rows.begin;
    });
    for (int64_t i = 0; i < count; ++i) {
      const Footprint& footprint = footprints[roi(i)];
      if (i == 0 || map_of(roi(i)) != map_of(roi(i - 1))) {
        groups.push_back({footprint.level, footprint.image, i, i});
      }
      ++groups.back().end;
    }
  }

  uint32_t roi(int64_t position) const { return number_of(order[position]); }

  Scratch<Footprint> footprints;
  Scratch<Entry> order;
  std::vector<Group> groups;
};

}  // namespace
}  // namespace torchroi
