// RoIPool's bin edges, in exact integer arithmetic, and its choice of maximum.
#pragma once

#include "geometry/roi.h"
#include "ops/roi_pool/problem.h"

namespace torchroi {
namespace {

struct BinnedAxis {
  int64_t start;
  int64_t quotient;    // of the length by the bin count, kept apart so that no product overflows
  uint32_t remainder;  // of the same
  int bins, pixels;

  template <class T>
  static TORCHROI_INLINE BinnedAxis place(T low, T high, int bins, int pixels) {
    low = round_half_away(low);
    high = maximum(low, round_half_away(high));
    // Shrinking far corners together keeps every bin edge on its side of the map.
    while (maximum(-low, high) > T(0x1p60)) {
      low = shrink(low);
      high = shrink(high);
    }
    const int64_t length = int64_t(high) - int64_t(low) + 1;
    return {int64_t(low), length / bins, uint32_t(length % bins), bins, pixels};
  }

  TORCHROI_INLINE Span bin(int index) const { return {edge(index, 0), edge(index + 1, bins - 1)}; }
  TORCHROI_INLINE Span reach() const {
    return {on_map(start), on_map(start + bins * quotient + remainder)};
  }

  // These two mean what they do in SampledAxis. Here a step is a pixel, and every weight is 1.
  TORCHROI_INLINE int most_taps() const { return int(minimum<int64_t>(quotient + 2, pixels)); }
  template <class Emit>
  TORCHROI_INLINE bool for_each_tap(int index, const Emit& emit, Span steps) const {
    const Span covered = bin(index);
    for (int step = steps.begin; step < minimum(covered.size(), steps.end); ++step)
      emit(covered.begin + step, 1);
    return steps.end < covered.size();
  }

  TORCHROI_INLINE int edge(int index, int round_up) const {
    // There are at most 2^16 bins, so this sum fits.
    const uint32_t extra = (uint32_t(index) * remainder + uint32_t(round_up)) / uint32_t(bins);
    return on_map(start + index * quotient + extra);
  }

  TORCHROI_INLINE int on_map(int64_t pixel) const { return int(clamp<int64_t>(pixel, 0, pixels)); }

  // Equals std::round, which is a library call on the CPU.
  template <class T>
  static TORCHROI_INLINE T round_half_away(T value) {
    constexpr T kJustUnderHalf = T(0.5) - (sizeof(T) == 4 ? T(0x1p-25) : T(0x1p-54));
    return std::trunc(value + std::copysign(kJustUnderHalf, value));
  }

  template <class T>
  static TORCHROI_INLINE T shrink(T corner) {
    return std::abs(corner) > T(0x1p30) ? corner * T(0.5) : corner;
  }
};

template <class T>
TORCHROI_INLINE PlacedRoi<T, BinnedAxis> place_roi(const RoiPoolProblem& problem, int64_t index) {
  const Roi<T> roi = read_roi<T>(problem, index);
  const FeatureMap& map = problem.levels[0];
  return {roi, BinnedAxis::place(roi.y1, roi.y2, problem.bin_rows, map.height),
          BinnedAxis::place(roi.x1, roi.x2, problem.bin_columns, map.width)};
}

// Whether `value` replaces an earlier `best`. The first maximum stays, and NaN beats every number.
template <class V>
TORCHROI_INLINE auto beats(const V& value, const V& best) {
  return ((value <= best) == 0) & (best == best);
}

// The same where neither is NaN, in one instruction.
template <class V>
TORCHROI_INLINE auto beats_number(const V& value, const V& best) {
  return value > best;
}

// The same for values that come in any order, with their places in row-major order.
template <class T, class Index>
TORCHROI_INLINE bool beats_at(T value, Index index, T best, Index best_index) {
  return beats(value, best) | (!beats(best, value) & (index < best_index));
}

}  // namespace
}  // namespace torchroi
