// RoIAlign along one axis. Averaged bilinear sampling is separable: a bin's weight on a pixel is
// the product of its weights, here called taps, on that pixel's row and on its column.
#pragma once

#include "geometry/roi.h"
#include "ops/roi_align/problem.h"

namespace torchroi {
namespace {

template <class T>
struct SampledAxis {
  // With more samples than this in a bin, those off the map are skipped without being visited.
  static constexpr int kMostVisitedSamples = 1024;

  T start, bin_size;
  T samples;  // per bin; a whole number, but it may exceed every integer type
  T growth;   // the derivative of the sampled length by the box's length
  int bins, pixels;
  // While `moving`, taps are derivatives: `start` changes at `drift` and `bin_size` at `stretch`.
  bool moving;
  T drift, stretch;

  static TORCHROI_INLINE SampledAxis place(const RoiAlignProblem& problem, T low, T high, int bins,
                                           int pixels) {
    const T shift = problem.aligned ? T(0.5) : T(0);
    const T start = low - shift;
    const T length = (high - shift) - start;
    const T growth = problem.aligned || length > 1 ? T(1) : length == 1 ? T(0.5) : T(0);
    const T bin_size = (growth == 0 ? T(1) : length) / T(bins);
    const T samples = problem.sampling_ratio > 0 ? T(problem.sampling_ratio) : std::ceil(bin_size);
    return {start, bin_size, maximum(samples, T(0)), growth, bins, pixels, false, 0, 0};
  }

  TORCHROI_INLINE void move(T low_velocity, T high_velocity) {
    moving = true;
    drift = low_velocity;
    stretch = growth * (high_velocity - low_velocity) / T(bins);
  }

  // Holds every tap.
  TORCHROI_INLINE Span reach() const {
    const T end = start + T(bins) * bin_size;
    const T low = clamp(minimum(start, end) - rounding(), T(0), T(pixels - 1));
    const T high = clamp(maximum(start, end) + rounding(), T(0), T(pixels - 1));
    return {int(low), minimum(int(high) + 2, pixels)};
  }

  // More than rounding can move two samples apart.
  TORCHROI_INLINE T rounding() const {
    return (std::abs(start) + std::abs(start + T(bins) * bin_size)) * T(1e-6);
  }

  // No bin has more taps.
  TORCHROI_INLINE int most_taps() const {
    return int(minimum(minimum(2 * samples, T(pixels)), std::abs(bin_size) + rounding() + 3));
  }

  // No bin's sum along this axis is rounded more often, for its taps and for their samples.
  TORCHROI_INLINE T most_roundings() const {
    const T most_visited = maximum(T(kMostVisitedSamples), 2 * T(pixels) + 8);
    return T(most_taps()) + minimum(samples, most_visited);
  }

  // Calls `emit(pixel, weight)` for each pixel with a weight in the bin, in rising order. Pixels
  // of weight zero are left out, so that an infinity there does not turn into NaN.
  // A long bin can be taken in `steps`, of at most two taps each. Returns whether any steps remain.
  template <class Emit>
  TORCHROI_INLINE bool for_each_tap(int bin, const Emit& emit, Span steps = {0, INT32_MAX}) const {
    const Run run = samples_to_visit(bin);
    const int last = minimum(run.count, steps.end);
    const T share = T(1) / samples;
    int pending = -2;
    T weight = 0;       // on pixel `pending`
    T next_weight = 0;  // on the pixel after it
    // One step past the last sample flushes what is pending.
    for (int visited = steps.begin; visited <= last; ++visited) {
      const bool done = visited == last;
      const T ordinal = ordinal_at(visited, run);
      const T position = run.position(ordinal);
      if (!done && !counts(position)) continue;
      const Sample sample = sample_at(position);
      const int pixel = done ? pending + 2 : sample.pixel;
      for (const int end = minimum(pixel, pending + 2); pending < end; ++pending) {
        if (weight != 0) emit(pending, weight);
        weight = next_weight;
        next_weight = 0;
      }
      pending = pixel;
      if (!moving) {
        weight += sample.weight(share);
        next_weight += sample.next_weight(share);
      } else if (position >= 0 && pixel < pixels - 1) {
        const T velocity = drift + (T(bin) + (run.skipped + ordinal) * share) * stretch;
        weight -= velocity * share;
        next_weight += velocity * share;
      }
    }
    return last < run.count;
  }

  // Steps that hold all of a bin's taps on `some` pixels.
  TORCHROI_INLINE Span steps_over(int bin, Span some) const {
    constexpr int kFewSamples = 32;
    if (samples <= kFewSamples) return {0, INT32_MAX};
    const Run run = samples_to_visit(bin);
    const auto steps_before = [&](int pixel) {
      Span open{0, run.count};
      while (!open.empty()) {
        const int middle = open.begin + open.size() / 2;
        const bool before = run.position(ordinal_at(middle, run)) < T(pixel);
        open = before ? Span{middle + 1, open.end} : Span{open.begin, middle};
      }
      return open.begin;
    };
    return {steps_before(some.begin - 1), steps_before(some.end + 2)};
  }

  // The bilinear rule. A sample lies `fraction` of the way from `pixel` to the next, and splits its
  // `share` of the bin between the two.
  struct Sample {
    int pixel;
    T fraction;

    TORCHROI_INLINE T weight(T share) const { return (T(1) - fraction) * share; }
    TORCHROI_INLINE T next_weight(T share) const { return fraction * share; }
  };

  TORCHROI_INLINE bool counts(T position) const {
    return (position >= T(-1)) & (position <= T(pixels));
  }
  TORCHROI_INLINE Sample sample_at(T position) const {
    const T clamped = clamp(position, T(0), T(pixels - 1));
    return {int(clamped), clamped - T(int(clamped))};
  }

  // The `count` samples from number `first` on, where sample i lies at
  // origin + (i + 0.5) * length / samples. Numbering starts after `skipped` of the bin's samples.
  struct Run {
    T origin, length, samples, skipped, first;
    int count;

    TORCHROI_INLINE T ordinal(int index) const { return T(index) + (first + T(0.5)); }
    TORCHROI_INLINE T position(T ordinal) const { return origin + ordinal * length / samples; }
  };

  // Steps go the way that positions rise.
  TORCHROI_INLINE T ordinal_at(int step, const Run& run) const {
    return run.ordinal(bin_size < 0 ? run.count - 1 - step : step);
  }

  TORCHROI_INLINE Run samples_to_visit(int bin) const {
    const T bin_start = start + T(bin) * bin_size;
    if (samples <= T(kMostVisitedSamples))
      return {bin_start, bin_size, samples, 0, 0, int(samples)};
    // Only adaptive sampling gets here, so samples are just under a pixel apart.
    const double step = double(bin_size) / double(samples);
    const double low = double(start) + bin * double(bin_size);
    const double before = clamp(std::floor((-3 - low) / step), 0.0, double(samples));
    const double origin = low + before * step;
    const double left = minimum(double(samples) - before, std::ceil((pixels + 2 - origin) / step));
    const int count = int(clamp(left, 0.0, 2.0 * pixels + 8));
    // Further out, T could no longer place a sample to within a pixel.
    constexpr T kFarthest = sizeof(T) == 4 ? T(0x1p20) : T(0x1p48);
    if (std::abs(start) + samples < kFarthest)
      return {bin_start, bin_size, samples, 0, T(before), count};
    return {T(origin), T(step), 1, T(before), 0, count};
  }
};

template <class T>
TORCHROI_INLINE PlacedRoi<T, SampledAxis<T>> place_roi(const RoiAlignProblem& problem,
                                                       int64_t index) {
  const Roi<T> roi = read_roi<T>(problem, index);
  const FeatureMap& map = problem.levels[roi.level];
  auto y = SampledAxis<T>::place(problem, roi.y1, roi.y2, problem.bin_rows, map.height);
  auto x = SampledAxis<T>::place(problem, roi.x1, roi.x2, problem.bin_columns, map.width);
  if (problem.moving_axis != MovingAxis::None) {
    const T* velocity = static_cast<const T*>(problem.velocities) + 4 * index;
    const T scale = T(map.scale);
    if (problem.moving_axis == MovingAxis::X) x.move(velocity[0] * scale, velocity[2] * scale);
    if (problem.moving_axis == MovingAxis::Y) y.move(velocity[1] * scale, velocity[3] * scale);
  }
  return {roi, y, x};
}

// The most that rounding can make of a mean of ones, or 1 if the problem wants no cap.
template <class T>
TORCHROI_INLINE T rounding_ceiling(const RoiAlignProblem& problem,
                                   const PlacedRoi<T, SampledAxis<T>>& placed) {
  if (!problem.cap_at_one || problem.moving_axis != MovingAxis::None) return 1;
  constexpr T kEpsilon = sizeof(T) == 4 ? T(0x1p-23) : T(0x1p-52);
  const T roundings = placed.y.most_roundings() + placed.x.most_roundings() + 16;
  // CUDA sums a tall bin in parts, and goes through the columns again for each.
  const T parts = 1 + T(placed.y.most_taps()) / 128;
  return 1 + roundings * parts * kEpsilon;
}

// Values in (1, ceiling] become 1. Others stay, so that a mask may hold larger numbers.
template <class V>
TORCHROI_INLINE V capped(const V& value, Scalar<V> ceiling) {
  const V one = splat<V>(1);
  return choose((value > one) & (value <= splat<V>(ceiling)), one, value);
}

}  // namespace
}  // namespace torchroi
