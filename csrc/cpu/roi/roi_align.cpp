// RoIAlign forward, in two passes: rows are blended into one line for each bin row, and each line's
// columns into bins.
#include "cpu/support/begin_target.h"

#include "cpu/roi/roi_align_direct.h"
#include "cpu/roi/roi_sweep.h"
#include "cpu/roi/roi_taps.h"

namespace torchroi {
namespace {

// target[i * step] = the sum over Taps taps of weight * source(tap.index)[offset(i)], for i <
// count.
template <class T, int Vectors, int Taps, bool Add, class Source, class Offset>
TORCHROI_INLINE void blend_taps(const Tap<T>* taps, const Source& source, const Offset& offset,
                                int count, Vec<T>* target, int64_t step) {
  decltype(source(0)) sources[Taps];
  Vec<T> weights[Taps];
  TORCHROI_UNROLL
  for (int t = 0; t < Taps; ++t) {
    sources[t] = source(taps[t].index), weights[t] = splat<Vec<T>>(taps[t].weight);
  }
  for (int i = 0; i < count; ++i, target += step) {
    const int64_t at = offset(i);

    TORCHROI_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec<T> first = load<T>(sources[0] + at + v * kLanes<T>);
      Vec<T> sum = Add ? multiply_add(weights[0], first, target[v]) : weights[0] * first;
      TORCHROI_UNROLL
      for (int t = 1; t < Taps; ++t) {
        sum = multiply_add(weights[t], load<T>(sources[t] + at + v * kLanes<T>), sum);
      }
      target[v] = sum;
    }
  }
}

// The same for any number of taps, four at a time so that they stay in registers.
template <class T, int Vectors, class Source, class Offset>
TORCHROI_INLINE void blend(const Tap<T>* taps, int tap_count, const Source& source,
                           const Offset& offset, int count, Vec<T>* target, int64_t step) {
  if (tap_count == 0) {
    for (int i = 0; i < count; ++i) memset(target + i * step, 0, Vectors * kVectorBytes);
    return;
  }
  const int lead = (tap_count - 1) % 4 + 1;
  if (lead == 3) {
    blend_taps<T, Vectors, 3, false>(taps, source, offset, count, target, step);
  } else if (lead == 2) {
    blend_taps<T, Vectors, 2, false>(taps, source, offset, count, target, step);
  } else if (lead == 4) {
    blend_taps<T, Vectors, 4, false>(taps, source, offset, count, target, step);
  } else {
    blend_taps<T, Vectors, 1, false>(taps, source, offset, count, target, step);
  }
  for (int t = lead; t < tap_count; t += 4) {
    blend_taps<T, Vectors, 4, true>(taps + t, source, offset, count, target, step);
  }
}

template <class T>
class AlignPooler : public TapPlan<T> {
 public:
  struct State {
    Scratch<Vec<T>> lines, bins, grads;
  };

  using TapPlan<T>::TapPlan;

  bool prefers_planar(int64_t, int64_t channels) const { return 4 * channels <= kLanes<T>; }

  template <int Vectors, class S>
  void pool(int64_t roi, Channels channels, const Window<S> window, State& state) const {
    constexpr int kMostLinePixels = 512;
    const RoiTaps<T> taps = this->taps_of(roi);
    const int width = taps.column_count, bin_columns = problem_.bin_columns;
    const int step = minimum(bin_rows_per_step(problem_), kMostLinePixels / (width + 1) + 1);
    const int64_t line_vectors = int64_t(width) * Vectors;
    Vec<T>* lines = state.lines.reserve(step * line_vectors);
    Vec<T>* bins = state.bins.reserve(int64_t(step) * bin_columns * Vectors);
    for (int first = 0; first < problem_.bin_rows; first += step) {
      const Span rows{first, minimum(first + step, problem_.bin_rows)};
      for (int row = rows.begin; row < rows.end; ++row) {
        blend<T, Vectors>(
            taps.y.of(row), taps.y.count(row), [&](int y) { return window.row(y); },
            [&](int i) { return taps.columns[i] * window.pixel_stride; }, width,
            lines + (row - first) * line_vectors, Vectors);
      }
      blend_columns<Vectors>(taps, lines, rows.size(), bins);
      const Matrix pooled = pooled_matrix(problem_, problem_.pooled, roi, channels, rows);
      if (!problem_.dots) {
        store_columns<T>(bins, pooled);
        continue;
      }
      Vec<T> sums[Vectors] = {};
      dot(bins, pooled, sums, state);
      for (int c = 0; c < channels.count; ++c)
        dots(roi)[channels.first + c] += sums[c / kLanes<T>][c % kLanes<T>];
    }
  }

  // A line is one bin row of one channel. Rows are blended a tile of columns at a time, and then
  // transposed so that each lane holds a line.
  void pool_planar(int64_t roi, Channels channels, State& state) const {
    const RoiTaps<T>& taps = this->taps_of(roi);
    const Pooled& pooled = problem_.pooled;
    const int bin_rows = problem_.bin_rows, bin_columns = problem_.bin_columns;
    const Footprint& place = this->layout.footprints[roi];
    const FeatureMap& map = problem_.levels[place.level];
    Vec<T>* lines = state.lines.reserve(taps.column_count);
    Vec<T>* bins = state.bins.reserve(bin_columns);
    // A gradient's lines are evenly spaced only within a channel.
    const int64_t total = channels.count * bin_rows;
    for (int64_t first = 0, count; first < total; first += count) {
      const Channels channel{channels.first + first / bin_rows, 1};
      const int row = int(first % bin_rows);
      count = minimum<int64_t>(kLanes<T>, problem_.dots ? bin_rows - row : total - first);
      visit_storage<T>(
          pixel_address(map, place.image, channel.first, 0, 0), map.dtype,
          [&](const auto* plane) { blend_planes(taps, map, plane, row, int(count), lines); });
      blend_columns<1>(taps, lines, 1, bins);
      Matrix target = pooled_matrix(problem_, pooled, roi, channel, {row, row + 1});
      target.rows = count, target.row_stride = bin_columns * pooled.bin_stride;
      if (!problem_.dots) {
        store_columns<T>(bins, target);
        continue;
      }
      Vec<T> sums{};
      dot(bins, target, &sums, state);
      for (int line = 0; line < count; ++line) dots(roi)[channel.first] += sums[line];
    }
  }

 private:
  T* dots(int64_t roi) const { return static_cast<T*>(problem_.dots) + roi * problem_.channels; }

  template <int Vectors>
  void blend_columns(const RoiTaps<T>& taps, const Vec<T>* lines, int line_count,
                     Vec<T>* bins) const {
    const int bin_columns = problem_.bin_columns;
    const int64_t line_stride = int64_t(taps.column_count) * Vectors * kLanes<T>;
    const AxisTaps<T> x = taps.x;
    for (int column = 0; column < bin_columns; ++column) {
      blend<T, Vectors>(
          x.of(column), x.count(column),
          [&](int i) { return reinterpret_cast<const T*>(lines + int64_t(i) * Vectors); },
          [&](int line) { return line * line_stride; }, line_count, bins + column * Vectors,
          int64_t(bin_columns) * Vectors);
    }
    if (taps.finite) return;
    for (int64_t i = 0; i < int64_t(line_count) * bin_columns * Vectors; ++i)
      bins[i] = splat<Vec<T>>(T(NAN));
  }

  template <class S>
  void blend_planes(const RoiTaps<T>& taps, const FeatureMap& map, const S* first_plane,
                    int first_row, int line_count, Vec<T>* lines) const {
    const int64_t row_stride = map.row_stride, column_stride = map.column_stride;
    for (int i = 0; i < taps.column_count;) {
      const int x = taps.columns[i];
      int covered = 1, width = 1;
      for (; i + covered < taps.column_count && unsigned(taps.columns[i + covered] - x) < kLanes<T>;
           ++covered) {
        width = maximum(width, taps.columns[i + covered] - x + 1);
      }
      if (column_stride == 1) width = map.width - x;
      Vec<T> tile[kLanes<T>] = {};
      const S* plane = first_plane + x * column_stride;
      for (int line = 0, row = first_row; line < line_count; ++line, ++row) {
        if (row == problem_.bin_rows) row = 0, plane += map.channel_stride;
        Vec<T> sum{};
        for (const Tap<T>*tap = taps.y.of(row), *end = taps.y.of(row + 1); tap != end; ++tap) {
          const Vec<T> values = load<T>(plane + tap->index * row_stride, width, column_stride);
          sum = multiply_add(splat<Vec<T>>(tap->weight), values, sum);
        }
        tile[line] = sum;
      }
      transpose<T>(tile);
      for (; covered > 0; --covered, ++i) lines[i] = tile[taps.columns[i] - x];
    }
  }

  // The dot product of each of `grad`'s rows with the same lane of `bins`.
  static void dot(const Vec<T>* bins, const Matrix& grad, Vec<T>* sums, State& state) {
    const int vectors = vectors_for<T>(grad.rows);
    Vec<T>* grads = state.grads.reserve(grad.columns * vectors);
    load_columns<T>(grad, grads);
    for (int v = 0; v < vectors; ++v) {
      Vec<T> sum{};
      for (int64_t i = v; i < grad.columns * vectors; i += vectors)
        sum = multiply_add(bins[i], grads[i], sum);
      sums[v] = sum;
    }
  }

  using TapPlan<T>::problem_;
};

template <class T>
void roi_align(const RoiAlignProblem& problem, Runtime& runtime) {
  if (align_directly<T>(problem, runtime)) return;
  const AlignPooler<T> pooler(problem, runtime);
  RoiSweep<T, AlignPooler<T>>(problem, pooler).run(runtime, [&](int threads) {
    const int64_t planes = problem.roi_count * problem.channels;
    if (problem.dots) return void(memset(problem.dots, 0, planes * sizeof(T)));
    fault_in(runtime, threads, problem.pooled.data,
             planes * bin_count(problem) * element_bytes(problem.pooled.dtype));
  });
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(RoiAlignProblem, roi_align);

}  // namespace
}  // namespace torchroi
