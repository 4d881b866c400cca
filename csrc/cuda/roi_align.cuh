// RoIAlign, forward and backward.
#pragma once

#include "../geometry/sampling.h"
#include "roi_gather.cuh"

namespace torchroi {
namespace {

template <class T>
struct AlignRule {
  using Problem = RoiAlignProblem;
  using Axis = SampledAxis<T>;
  static constexpr bool kIndexed = false;
  static constexpr int kTableTaps = 8;

  // A bin with more taps than the table holds works them out again each time.
  struct Entry {
    int bin, count;
    Tap<T> taps[kTableTaps];

    template <class Emit>
    TORCHROI_DEVICE void for_each_tap(const Axis& axis, const Emit& emit) const {
      if (count > kTableTaps) return axis.for_each_tap(bin, emit);
      for (int i = 0; i < count; ++i) emit(taps[i].index, taps[i].weight);
    }
  };

  static TORCHROI_INLINE T* dots(const Problem& problem) { return static_cast<T*>(problem.dots); }

  static TORCHROI_DEVICE void tabulate(const Axis& axis, int bin, Entry& entry) {
    int count = 0;
    axis.for_each_tap(bin, [&](int pixel, T weight) {
      if (count < kTableTaps) entry.taps[count] = {pixel, weight};
      ++count;
    });
    entry.bin = bin, entry.count = count;
  }

  template <class S>
  static TORCHROI_DEVICE void pool(const PlacedRoi<T, Axis>& placed, const Entry& row,
                                   const Entry& column, const PackSource<S>& source,
                                   T (&sums)[kPack], int32_t (&)[kPack]) {
#pragma unroll
    for (int c = 0; c < kPack; ++c) sums[c] = 0;
    row.for_each_tap(placed.y, [&](int y, T row_weight) {
      // Summing each row apart keeps rounding small in bins of many pixels.
      T line[kPack] = {};
      column.for_each_tap(placed.x, [&](int x, T weight) {
        T values[kPack];
        source.load(y, x, values);
#pragma unroll
        for (int c = 0; c < kPack; ++c) line[c] = std::fma(weight, values[c], line[c]);
      });
#pragma unroll
      for (int c = 0; c < kPack; ++c) sums[c] = std::fma(row_weight, line[c], sums[c]);
    });
  }

  template <class Emit>
  static TORCHROI_DEVICE void for_each_weight(const Axis& axis, int bin, Span pixels,
                                              const Emit& emit) {
    axis.for_each_tap(bin, [&](int pixel, T weight) {
      if (pixels.contains(pixel)) emit(pixel, weight);
    });
  }

  static TORCHROI_DEVICE void filter(const Problem&, int64_t, int64_t, int, int, int,
                                     T (&)[kPack]) {}
};

template <class T>
void roi_align(const RoiAlignProblem& problem, Runtime&) {
  PoolTiles<T, AlignRule<T>>::run(problem);
}

template <class T>
void roi_align_backward(const RoiAlignProblem& problem, Runtime& runtime) {
  GatherTiles<T, AlignRule<T>>::run(problem, runtime);
}

}  // namespace
}  // namespace torchroi
