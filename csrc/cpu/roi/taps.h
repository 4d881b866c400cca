// RoIAlign's plan: each RoI's taps, worked out once and shared by all channels.
#pragma once

#include "cpu/roi/order.h"

namespace torchroi {
namespace {

// Bin b has `taps[starts[b]..starts[b + 1])`.
template <class T>
struct AxisTaps {
  int* starts;
  Tap<T>* taps;

  TORCHROI_INLINE Slice<Tap<T>> of(int bin) const { return of({bin, bin + 1}); }
  TORCHROI_INLINE Slice<Tap<T>> of(Span bins) const {
    return {taps + starts[bins.begin], taps + starts[bins.end]};
  }
};

template <class T>
struct RoiTaps {
  AxisTaps<T> y;  // whose indices are rows of the map
  AxisTaps<T> x;  // whose indices are places in `columns`
  // The map's columns in use: all from the first tap to the last, or if taps are fewer, one a tap.
  int* columns;
  int column_count;
  bool finite;
  T ceiling;  // see rounding_ceiling
};

// Memory that never moves, taken in pieces whose size is known only once they are written.
template <class Item>
class Arena {
 public:
  Item* room_for(int64_t count) {
    if (end_ - next_ < count) {
      chunk_items_ = maximum(count, minimum(2 * chunk_items_, kMostChunkItems));
      next_ = chunks_.emplace_back().reserve(chunk_items_);
      end_ = next_ + chunk_items_;
    }
    return next_;
  }
  void take(int64_t count) { next_ += count; }

 private:
  static constexpr int64_t kMostChunkItems = 1 << 17;

  std::vector<Scratch<Item>> chunks_;
  Item* next_ = nullptr;
  Item* end_ = nullptr;
  int64_t chunk_items_ = 1024;
};

// See order.h for what a plan provides.
template <class T>
class TapPlan {
 public:
  explicit TapPlan(const RoiAlignProblem& problem) : order(problem), problem_(problem) {
    rois_.reserve(problem.roi_count);
  }

  void start(int threads) { memory_.resize(threads); }

  TORCHROI_INLINE void add(int thread, int64_t roi, PlacedRoi<T, SampledAxis<T>> placed) {
    ThreadMemory& memory = memory_[thread];
    RoiTaps<T> taps;
    taps.finite = placed.roi.finite;
    taps.ceiling = rounding_ceiling(problem_, placed);
    if (!taps.finite) placed.y.samples = placed.x.samples = 0;

    const int bin_rows = problem_.bin_rows;
    const int bin_columns = problem_.bin_columns;
    const int start_count = bin_rows + bin_columns + 2;
    const int64_t most_x_taps = most_taps(placed.x);
    int* ints = memory.ints.room_for(start_count + most_x_taps);
    taps.y = {ints, memory.taps.room_for(most_taps(placed.y) + most_x_taps)};
    const Span rows = fill(placed.y, taps.y);
    const int y_taps = taps.y.starts[bin_rows];
    taps.x = {ints + bin_rows + 1, taps.y.taps + y_taps};
    const Span columns = fill(placed.x, taps.x);
    const int x_taps = taps.x.starts[bin_columns];
    taps.columns = ints + start_count;
    taps.column_count = list_columns(columns, taps.x.taps, x_taps, taps.columns);

    memory.ints.take(start_count + taps.column_count);
    memory.taps.take(y_taps + x_taps);
    rois_[roi] = taps;
    order.add(roi, {placed.roi.image, placed.roi.level, rows, columns});
  }

  // For work that has no direct route.
  void add_every_roi(Runtime& runtime, const RouteCost& cost) {
    const double cycles = CallCost(cost, problem_, 0).setup() * problem_.roi_count;
    fill_plan(problem_, runtime, cycles, *this, [&](int thread, int64_t begin, int64_t end) {
      for (int64_t roi = begin; roi < end; ++roi) add(thread, roi, place_roi<T>(problem_, roi));
    });
  }

  const RoiTaps<T>& taps_of(int64_t roi) const { return rois_[roi]; }

  double reads(int64_t roi) const { return double(row_taps(roi).size()) * rois_[roi].column_count; }

  double pixels_read(int64_t roi) const {
    const double rows = minimum<int64_t>(order.footprint(roi).rows.size(), row_taps(roi).size());
    return rows * rois_[roi].column_count;
  }

  template <class Visitor>
  void for_each_row(int64_t roi, const Visitor& visitor) const {
    for (const Tap<T>& tap : row_taps(roi)) visitor(tap.index);
  }

  RoiOrder order;

 private:
  struct alignas(kCacheLine) ThreadMemory {
    Arena<int> ints;
    Arena<Tap<T>> taps;
  };

  Slice<Tap<T>> row_taps(int64_t roi) const { return rois_[roi].y.of({0, problem_.bin_rows}); }

  // In all bins together. Samples give two taps each, and neighbouring bins share few pixels.
  static int64_t most_taps(const SampledAxis<T>& axis) {
    constexpr int kFewSamples = 4;
    const double by_samples = 2 * samples_along(axis);
    if (axis.samples <= kFewSamples) return int64_t(by_samples);
    const double by_pixels =
        axis.reach().size() + (3 + minimum<double>(axis.rounding(), axis.pixels)) * axis.bins;
    return int64_t(minimum(by_samples, by_pixels));
  }

  // Returns the pixels that the taps span.
  static TORCHROI_INLINE Span fill(const SampledAxis<T> axis, const AxisTaps<T> target) {
    int count = 0;
    int low = axis.pixels;
    int high = -1;
    for (int bin = 0; bin < axis.bins; ++bin) {
      target.starts[bin] = count;
      axis.for_each_tap(bin, [&](int pixel, T weight) {
        target.taps[count++] = {pixel, weight};
        low = minimum(low, pixel);
        high = maximum(high, pixel);
      });
    }
    target.starts[axis.bins] = count;
    return count ? Span{low, high + 1} : Span{0, 0};
  }

  // Writes the columns in use and returns their number. The taps' indices become places among them.
  static int list_columns(Span spanned, Tap<T>* taps, int tap_count, int* columns) {
    if (spanned.size() > tap_count) {
      for (int i = 0; i < tap_count; ++i) columns[i] = std::exchange(taps[i].index, i);
      return tap_count;
    }
    std::iota(columns, columns + spanned.size(), spanned.begin);
    for (int i = 0; i < tap_count; ++i) taps[i].index -= spanned.begin;
    return spanned.size();
  }

  const RoiAlignProblem& problem_;
  Scratch<RoiTaps<T>> rois_;
  std::vector<ThreadMemory> memory_;
};

}  // namespace
}  // namespace torchroi
