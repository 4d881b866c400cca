// RoIPool, a pixel at a time. See Note [Direct pooling].
#pragma once

#include "cpu/roi/roi_direct.h"
#include "geometry/binning.h"

namespace torchroi {
namespace {

template <class T>
class DirectMaxima {
 public:
  TORCHROI_INLINE void place(const PlacedRoi<T, BinnedAxis>& placed, const FeatureMap&) {
    finite_ = placed.roi.finite;
    Span* span = spans_.reserve(placed.y.bins + placed.x.bins);
    for (int i = 0; i < placed.y.bins; ++i) *span++ = finite_ ? placed.y.bin(i) : Span{0, 0};
    for (int i = 0; i < placed.x.bins; ++i) *span++ = placed.x.bin(i);
  }

  template <class S>
  TORCHROI_INLINE void pool(const RoiPoolProblem& problem, const S* plane, int64_t output,
                            OutputRun<T>& outputs) const {
    const FeatureMap& map = problem.levels[0];
    const Span* const first_column = &spans_[problem.bin_rows];
    for (const Span* rows = &spans_[0]; rows != first_column; ++rows) {
      for (const Span* columns = first_column; columns != first_column + problem.bin_columns;
           ++columns) {
        Maximum best{finite_ ? T(0) : T(NAN), -1};
        if (!rows->empty() && !columns->empty()) best = maximum_in(*rows, *columns, plane, map);
        outputs.push(best.value);
        if (problem.argmax) problem.argmax[output++] = best.pixel;
      }
    }
  }

 private:
  struct Maximum {
    T value;
    int pixel;
  };

  // Which pixel wins cannot be predicted, so nothing branches on it.
  template <class S>
  static TORCHROI_INLINE Maximum maximum_in(Span rows, Span columns, const S* plane,
                                            const FeatureMap& map) {
    Maximum best{-kInfinity<T>, rows.begin * map.width + columns.begin};
    for (int y = rows.begin; y < rows.end; ++y) {
      const S* source = plane + y * map.row_stride + columns.begin * map.column_stride;
      const int end = y * map.width + columns.end;
      for (int pixel = end - columns.size(); pixel < end; ++pixel, source += map.column_stride) {
        const T value = load_one<T>(source);
        // Nothing beats the first NaN.
        if (__builtin_expect(value != value, 0)) return {value, pixel};
        best.pixel += (pixel - best.pixel) & -int(value > best.value);
        best.value = maximum(value, best.value);
      }
    }
    return best;
  }

  Scratch<Span> spans_;
  bool finite_ = false;
};

// Returns false, having done nothing, if a plan would be quicker.
template <class T>
bool pool_maxima_directly(const RoiPoolProblem& problem, Runtime& runtime) {
  const double bins = bin_count(problem);
  const RoiCycles cycles = mean_cycles<T>(problem, [&](const PlacedRoi<T, BinnedAxis>& placed) {
    const double rows = placed.y.reach().size(), columns = placed.x.reach().size();
    const double reads = (rows + problem.bin_rows - 1) * (columns + problem.bin_columns - 1);
    const double sides = problem.bin_rows + problem.bin_columns;
    return RoiCycles{
        55 + 14 * sides + problem.channels * (8 + 7 * bins + 2.5 * reads),
        170 + 19 * sides + vectors_for<T>(problem.channels) * (40 + 7 * bins + 1.5 * reads)};
  });
  if (cycles.favour_direct()) pool_directly<T, DirectMaxima<T>>(problem, runtime, cycles.direct);
  return cycles.favour_direct();
}

}  // namespace
}  // namespace torchroi
