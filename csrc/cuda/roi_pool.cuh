// RoIPool, forward and backward.
#pragma once

#include "../geometry/binning.h"
#include "roi_gather.cuh"

namespace torchroi {
namespace {

template <class T, bool Indexed>
struct MaxRule {
  using Problem = RoiPoolProblem;
  using Axis = BinnedAxis;
  using Entry = Span;
  static constexpr bool kIndexed = Indexed;
  static constexpr int kResidentBlocks = kMostResidentBlocks;

  static TORCHROI_INLINE T* dots(const Problem&) { return nullptr; }

  static TORCHROI_DEVICE void tabulate(const Axis& axis, int bin, Span& entry) {
    entry = axis.bin(bin);
  }

  template <class S>
  static TORCHROI_DEVICE void pool(const PlacedRoi<T, Axis>& placed, Span rows, Span columns,
                                   const PackSource<S>& source, T (&best)[kPack],
                                   int32_t (&indices)[kPack]) {
    const int width = placed.x.pixels;
    const bool empty = rows.empty() || columns.empty();
#pragma unroll
    for (int c = 0; c < kPack; ++c) {
      best[c] = empty ? T(0) : T(-INFINITY);
      indices[c] = empty ? -1 : rows.begin * width + columns.begin;
    }
    for (int y = rows.begin; y < rows.end; ++y) {
      for (int x = columns.begin; x < columns.end; ++x) {
        T values[kPack];
        source.load(y, x, values);
#pragma unroll
        for (int c = 0; c < kPack; ++c) {
          if (beats(values[c], best[c])) best[c] = values[c], indices[c] = y * width + x;
        }
      }
    }
  }

  template <class Emit>
  static TORCHROI_DEVICE void for_each_weight(const Axis& axis, int bin, Span pixels,
                                              const Emit& emit) {
    const Span covered = axis.bin(bin).within(pixels);
    for (int pixel = covered.begin; pixel < covered.end; ++pixel) emit(pixel, T(1));
  }
};

template <class T>
void roi_pool(const RoiPoolProblem& problem, Runtime&) {
  if (problem.argmax) return PoolTiles<T, MaxRule<T, true>>::run(problem);
  PoolTiles<T, MaxRule<T, false>>::run(problem);
}

template <class T>
void roi_pool_backward(const RoiPoolProblem& problem, Runtime& runtime) {
  GatherTiles<T, MaxRule<T, true>>::run(problem, runtime);
}

}  // namespace
}  // namespace torchroi
