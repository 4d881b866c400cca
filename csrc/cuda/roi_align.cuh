// RoIAlign, forward and backward.
#pragma once

#include "../geometry/sampling.h"
#include "roi_gather.cuh"

namespace torchroi {
namespace {

constexpr int kTableTaps = 8;

// `FewTaps` promises that every bin's taps fit its table. That case needs far fewer registers.
template <class T, bool FewTaps = false>
struct AlignRule {
  using Problem = RoiAlignProblem;
  using Axis = SampledAxis<T>;
  static constexpr bool kIndexed = false;
  static constexpr int kResidentBlocks = FewTaps ? kMostResidentBlocks : 2;

  // A bin with more taps than the table holds works them out again each time.
  struct Entry {
    int bin, count;
    Tap<T> taps[kTableTaps];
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
    if (FewTaps || maximum(row.count, column.count) <= kTableTaps) {
#pragma unroll 1
      for (int i = 0; i < row.count; ++i) add_row(row.taps[i], column, source, sums);
      return;
    }
    placed.y.for_each_tap(row.bin, [&](int y, T row_weight) {
      // Summing each row apart keeps rounding small in bins of many pixels.
      T line[kPack] = {};
      placed.x.for_each_tap(column.bin, [&](int x, T weight) {
        T values[kPack];
        source.load(y, x, values);
        add_scaled(line, weight, values);
      });
      add_scaled(sums, row_weight, line);
    });
  }

  // Neighbouring taps are all requested before any is used. They share cache lines, which other
  // warps would evict during a wait.
  template <class S>
  static TORCHROI_DEVICE void add_row(Tap<T> row, const Entry& column, const PackSource<S>& source,
                                      T (&sums)[kPack]) {
    constexpr int kTogether = 3;
#pragma unroll 1
    for (int first = 0; first < column.count; first += kTogether) {
      const Tap<T>* taps = column.taps + first;
      T values[kTogether][kPack];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (first + i < column.count) source.load(row.index, taps[i].index, values[i]);
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (first + i < column.count) add_scaled(sums, row.weight * taps[i].weight, values[i]);
      }
    }
  }

  template <class Emit>
  static TORCHROI_DEVICE void for_each_weight(Axis axis, int bin, Span pixels, const Emit& emit) {
    axis.moving = false;  // It never is going backward; saying so frees registers.
    const auto emit_inside = [&](int pixel, T weight) {
      if (pixels.contains(pixel)) emit(pixel, weight);
    };
    axis.for_each_tap(bin, emit_inside, axis.steps_over(bin, pixels));
  }
};

template <class T>
void roi_align(const RoiAlignProblem& problem, Runtime&) {
  // A sample has at most two taps on an axis.
  if (problem.sampling_ratio > 0 && 2 * problem.sampling_ratio <= kTableTaps)
    return PoolTiles<T, AlignRule<T, true>>::run(problem);
  PoolTiles<T, AlignRule<T>>::run(problem);
}

template <class T>
void roi_align_backward(const RoiAlignProblem& problem, Runtime& runtime) {
  GatherTiles<T, AlignRule<T>>::run(problem, runtime);
}

}  // namespace
}  // namespace torchroi
