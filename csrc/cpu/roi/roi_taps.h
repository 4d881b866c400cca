// Every RoI's RoIAlign taps, worked out once and shared by all channels.
#pragma once

#include "cpu/roi/roi_layout.h"
#include "geometry/sampling.h"

namespace torchroi {
namespace {

// Bin b has `taps[starts[b]..starts[b + 1])`.
template <class T>
struct AxisTaps {
  int* starts;
  Tap<T>* taps;

  TORCHROI_INLINE const Tap<T>* of(int bin) const { return taps + starts[bin]; }
  TORCHROI_INLINE int count(int bin) const { return starts[bin + 1] - starts[bin]; }
};

template <class T>
struct RoiTaps {
  bool finite;
  AxisTaps<T> y;  // indexed by row
  AxisTaps<T> x;  // indexed by place in `columns`
  // All columns from the first tap to the last, or if those are more than the taps, the taps' own.
  int* columns;
  int column_count;
};

template <class T>
class TapPlan {
 public:
  TapPlan(const RoiAlignProblem& problem, Runtime& runtime) : layout(problem), problem_(problem) {
    const int64_t count = problem.roi_count;
    rois_.reserve(count);

    const int threads =
        threads_for(runtime, 60.0 * count * (problem.bin_rows + problem.bin_columns));
    arenas_.resize(threads);
    std::atomic<int> next_arena{0};
    run_shares(runtime, threads, count,
               [&](int64_t begin, int64_t end) { build(begin, end, arenas_[next_arena++]); });
    layout.sort<T>(problem);
  }

  const RoiTaps<T>& taps_of(int64_t roi) const { return rois_[roi]; }

  double cycles(int64_t roi) const {
    const RoiTaps<T>& taps = rois_[roi];
    return 100 + 2.0 * taps.y.starts[problem_.bin_rows] * taps.column_count +
           8.0 * bin_count(problem_);
  }

  double pixels_read(int64_t roi) const {
    const int rows =
        minimum(layout.footprints[roi].rows.size(), rois_[roi].y.starts[problem_.bin_rows]);
    return double(rows) * rois_[roi].column_count;
  }

  template <class Visitor>
  void for_each_row(int64_t roi, const Visitor& visitor) const {
    const AxisTaps<T>& y = rois_[roi].y;
    for (int i = 0, count = y.starts[problem_.bin_rows]; i < count; ++i) visitor(y.taps[i].index);
  }

  RoiLayout layout;

 protected:
  const RoiAlignProblem& problem_;

 private:
  // Memory that never moves, taken in pieces whose size is known only once they are written.
  template <class Item>
  class Pool {
   public:
    Item* room_for(int64_t count) {
      if (end_ - next_ < count) {
        block_size_ = maximum(count, minimum<int64_t>(2 * block_size_, 1 << 17));
        next_ = blocks_.emplace_back().reserve(block_size_), end_ = next_ + block_size_;
      }
      return next_;
    }
    void take(int64_t count) { next_ += count; }

   private:
    std::vector<Scratch<Item>> blocks_;
    Item *next_ = nullptr, *end_ = nullptr;
    int64_t block_size_ = 1024;
  };
  struct alignas(kCacheLine) Arena {
    Pool<int> ints;
    Pool<Tap<T>> taps;
  };

  // Samples give two taps each, and neighbouring bins share few pixels.
  static int64_t most_taps(const SampledAxis<T>& axis) {
    const double by_samples = 2.0 * axis.samples * axis.bins;
    if (axis.samples <= 4) return int64_t(by_samples);
    const double by_pixels =
        axis.reach().size() + (3 + minimum<double>(axis.rounding(), axis.pixels)) * axis.bins;
    return int64_t(minimum(by_samples, by_pixels));
  }

  void build(int64_t begin, int64_t end, Arena& arena) {
    const int rows = problem_.bin_rows, columns = problem_.bin_columns;
    for (int64_t roi = begin; roi < end; ++roi) {
      auto placed = place_roi<T>(problem_, roi);
      if (!placed.roi.finite) placed.y.samples = placed.x.samples = 0;
      const int64_t most_x = most_taps(placed.x);
      int* ints = arena.ints.room_for(rows + columns + 2 + most_x);
      Tap<T>* taps = arena.taps.room_for(most_taps(placed.y) + most_x);
      RoiTaps<T>& result = rois_[roi];
      result.finite = placed.roi.finite;
      const Span y = fill(placed.y, result.y = {ints, taps});
      ints += rows + 1, taps += result.y.starts[rows];
      const Span x = fill(placed.x, result.x = {ints, taps});
      const int x_taps = result.x.starts[columns];
      result.columns = ints += columns + 1;
      result.column_count = minimum(x.size(), x_taps);
      if (x.size() <= x_taps) {
        std::iota(ints, ints + x.size(), x.begin);
        for (int i = 0; i < x_taps; ++i) taps[i].index -= x.begin;
      } else {
        for (int i = 0; i < x_taps; ++i) ints[i] = std::exchange(taps[i].index, i);
      }
      arena.ints.take(rows + columns + 2 + result.column_count);
      arena.taps.take(result.y.starts[rows] + x_taps);
      layout.footprints[roi] = {placed.roi.image, placed.roi.level, y, x};
    }
  }

  // Returns the pixels that the taps span.
  static TORCHROI_INLINE Span fill(const SampledAxis<T> axis, const AxisTaps<T> target) {
    int count = 0, low = axis.pixels, high = -1;
    for (int bin = 0; bin < axis.bins; ++bin) {
      target.starts[bin] = count;
      axis.for_each_tap(bin, [&](int pixel, T weight) {
        target.taps[count++] = {pixel, weight};
        low = minimum(low, pixel), high = maximum(high, pixel);
      });
    }
    target.starts[axis.bins] = count;
    return count ? Span{low, high + 1} : Span{0, 0};
  }

  Scratch<RoiTaps<T>> rois_;

  std::vector<Arena> arenas_;
};

}  // namespace
}  // namespace torchroi
