// RoIAlign's planned arithmetic, for sweep.h. Averaged bilinear sampling is separable, so it takes
// two steps: a bin row's taps blend rows of the map into one line, and then each bin's column taps
// blend that line into the bin.
//
//   rows of the map       line             bins
//   . . . . . . .
//   . . . . . . .   ->    . . . . . . .  ->  o  o  o
//   . . . . . . .
//
// Every way of reading the map adds the same terms in the same order.
#pragma once

#include "cpu/roi/ring.h"
#include "cpu/roi/taps.h"

namespace torchroi {
namespace {

// For each i below `count`, sums weight * source(index)[offset(i)] over `Taps` taps. The sum is set
// in, or added to, the `Vectors` vectors at target[i * step].
template <class T, int Vectors, int Taps, bool Add, class Source, class Offset>
TORCHROI_INLINE void blend_taps(const Tap<T>* taps, const Source& source, const Offset& offset,
                                int count, Vec<T>* target, int64_t step) {
  decltype(source(0)) sources[Taps];
  Vec<T> weights[Taps];
  TORCHROI_UNROLL
  for (int t = 0; t < Taps; ++t) {
    sources[t] = source(taps[t].index);
    weights[t] = splat<Vec<T>>(taps[t].weight);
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
TORCHROI_INLINE void blend(Slice<Tap<T>> taps, const Source& source, const Offset& offset,
                           int count, Vec<T>* target, int64_t step) {
  if (taps.empty()) {
    for (int i = 0; i < count; ++i) memset(target + i * step, 0, Vectors * kVectorBytes);
    return;
  }
  const int leading = size_t(taps.size() - 1) % 4 + 1;
  if (leading == 3) {
    blend_taps<T, Vectors, 3, false>(taps.first, source, offset, count, target, step);
  } else if (leading == 2) {
    blend_taps<T, Vectors, 2, false>(taps.first, source, offset, count, target, step);
  } else if (leading == 4) {
    blend_taps<T, Vectors, 4, false>(taps.first, source, offset, count, target, step);
  } else {
    blend_taps<T, Vectors, 1, false>(taps.first, source, offset, count, target, step);
  }
  for (const Tap<T>* four = taps.first + leading; four != taps.last; four += 4) {
    blend_taps<T, Vectors, 4, true>(four, source, offset, count, target, step);
  }
}

template <class T>
class AlignPooler {
 public:
  struct Buffers {
    Scratch<Vec<T>> lines, bins, grads;
  };

  AlignPooler(const RoiAlignProblem& problem, const TapPlan<T>& plan)
      : plan(plan), problem_(problem) {}

  bool prefers_planar(int64_t, int64_t channels) const {
    return kPlanarAlignLanesPerChannel * channels <= kLanes<T>;
  }

  // Each lane holds a channel.
  template <int Vectors, class S>
  void pool(int64_t roi, Channels block, const Window<S> window, Buffers& buffers) const {
    constexpr int kLinePixelsPerStep = 512;  // so that the lines stay in the cache
    const RoiTaps<T> taps = plan.taps_of(roi);
    const int step =
        minimum(bin_rows_per_step(problem_), kLinePixelsPerStep / (taps.column_count + 1) + 1);
    const int64_t line_vectors = int64_t(taps.column_count) * Vectors;
    Vec<T>* lines = buffers.lines.reserve(step * line_vectors);
    Vec<T>* bins = buffers.bins.reserve(int64_t(step) * problem_.bin_columns * Vectors);
    for (int first = 0; first < problem_.bin_rows; first += step) {
      const Span rows{first, minimum(first + step, problem_.bin_rows)};
      for (int row = rows.begin; row < rows.end; ++row) {
        blend<T, Vectors>(
            taps.y.of(row), [&](int y) { return window.row(y); },
            [&](int i) { return taps.columns[i] * window.pixel_stride; }, taps.column_count,
            lines + (row - first) * line_vectors, Vectors);
      }
      blend_columns<Vectors>(taps, lines, rows.size(), bins);
      const Matrix pooled = pooled_matrix(problem_, problem_.pooled, roi, block, rows);
      if (problem_.dots) {
        add_dots(roi, block, rows, bins, pooled, buffers);
      } else {
        store_columns<T>(bins, pooled);
      }
    }
  }

  // Each lane holds a line, which is one bin row of one channel.
  void pool_planar(int64_t roi, Channels channels, Buffers& buffers) const {
    const RoiTaps<T>& taps = plan.taps_of(roi);
    const Footprint& footprint = plan.order.footprint(roi);
    const FeatureMap& map = problem_.levels[footprint.level];
    const int bin_rows = problem_.bin_rows;
    Vec<T>* lines = buffers.lines.reserve(taps.column_count);
    Vec<T>* bins = buffers.bins.reserve(problem_.bin_columns);
    const int64_t line_count = channels.count * bin_rows;
    for (int64_t first = 0; first < line_count;) {
      const int64_t channel = channels.first + first / bin_rows;
      const int row = int(first % bin_rows);
      // The lines of the gradient that `dots` reads are evenly spaced only within a channel.
      const int count =
          minimum<int64_t>(kLanes<T>, problem_.dots ? bin_rows - row : line_count - first);
      visit_storage<T>(
          pixel_address(map, footprint.image, channel, 0, 0), map.dtype,
          [&](const auto* plane) { blend_planar(taps, map, plane, row, count, lines); });
      blend_columns<1>(taps, lines, 1, bins);
      Matrix pooled = pooled_matrix(problem_, problem_.pooled, roi, {channel, 1}, {row, row + 1});
      pooled.rows = count;
      pooled.row_stride = problem_.bin_columns * problem_.pooled.bin_stride;
      if (problem_.dots) {
        const Vec<T> sums = line_dot(bins, load_grads(pooled, buffers), 1);
        for (int line = 0; line < count; ++line) dots_of(roi)[channel] += sums[line];
      } else {
        store_columns<T>(bins, pooled);
      }
      first += count;
    }
  }

  const TapPlan<T>& plan;

 private:
  template <int Vectors>
  void blend_columns(const RoiTaps<T>& taps, const Vec<T>* lines, int line_count,
                     Vec<T>* bins) const {
    const int bin_columns = problem_.bin_columns;
    const int64_t line_stride = int64_t(taps.column_count) * Vectors * kLanes<T>;
    const AxisTaps<T> x = taps.x;
    for (int column = 0; column < bin_columns; ++column) {
      blend<T, Vectors>(
          x.of(column),
          [&](int i) { return reinterpret_cast<const T*>(lines + int64_t(i) * Vectors); },
          [&](int line) { return line * line_stride; }, line_count, bins + column * Vectors,
          int64_t(bin_columns) * Vectors);
    }
    const int64_t count = int64_t(line_count) * bin_columns * Vectors;
    if (!taps.finite) {
      for (int64_t i = 0; i < count; ++i) bins[i] = splat<Vec<T>>(T(NAN));
    } else if (const T ceiling = taps.ceiling; ceiling > 1) {
      for (int64_t i = 0; i < count; ++i) bins[i] = capped(bins[i], ceiling);
    }
  }

  // Blends rows with the lanes along them, in tiles a vector wide. Transposing a tile then leaves a
  // line in each lane.
  template <class S>
  void blend_planar(const RoiTaps<T>& taps, const FeatureMap& map, const S* first_plane,
                    int first_row, int line_count, Vec<T>* lines) const {
    const int64_t stride = map.column_stride;
    for (int i = 0; i < taps.column_count;) {
      // Two tiles at once share the work on each tap, where columns lie close enough to fill both.
      const int x = taps.columns[i];
      const bool two_tiles = stride == 1 && x + 2 * kLanes<T> <= map.width &&
                             i + kLanes<T> < taps.column_count &&
                             taps.columns[i + kLanes<T>] == x + kLanes<T>;
      // The tiles start at column x, and serve the columns in use from place i to `end`.
      const unsigned reach = two_tiles ? 2 * kLanes<T> : kLanes<T>;
      int end = i + 1;
      int width = 1;
      for (; end < taps.column_count && unsigned(taps.columns[end] - x) < reach; ++end) {
        width = maximum(width, taps.columns[end] - x + 1);
      }
      if (stride == 1) width = map.width - x;  // A whole vector loads fastest.

      Vec<T> tiles[2][kLanes<T>];
      const S* corner = first_plane + x * stride;
      if (two_tiles) {
        blend_tiles<2>(taps.y, map, corner, first_row, line_count, tiles,
                       [](const S* pixels) { return load<T>(pixels); });
      } else {
        blend_tiles<1>(taps.y, map, corner, first_row, line_count, tiles,
                       [&](const S* pixels) { return load<T>(pixels, width, stride); });
      }
      for (; i < end; ++i) {
        const unsigned offset = taps.columns[i] - x;
        lines[i] = tiles[offset / kLanes<T>][offset % kLanes<T>];
      }
    }
  }

  template <int Tiles, class S, class Load>
  TORCHROI_INLINE void blend_tiles(const AxisTaps<T> y, const FeatureMap& map, const S* plane,
                                   int row, int line_count, Vec<T> (*tiles)[kLanes<T>],
                                   const Load& load_vector) const {
    const int64_t row_stride = map.row_stride;
    for (int line = 0; line < kLanes<T>; ++line, ++row) {
      if (row == problem_.bin_rows) {
        row = 0;
        plane += map.channel_stride;
      }
      const Slice<Tap<T>> row_taps = line < line_count ? y.of(row) : Slice<Tap<T>>{};
      // Adding to -0 changes nothing, not even the sign of a zero, so this agrees with `blend`.
      Vec<T> sums[Tiles];
      TORCHROI_UNROLL
      for (int t = 0; t < Tiles; ++t) sums[t] = row_taps.empty() ? Vec<T>{} : -Vec<T>{};
      for (const Tap<T>& tap : row_taps) {
        const S* pixels = plane + tap.index * row_stride;
        TORCHROI_UNROLL
        for (int t = 0; t < Tiles; ++t) {
          sums[t] =
              multiply_add(splat<Vec<T>>(tap.weight), load_vector(pixels + t * kLanes<T>), sums[t]);
        }
      }
      TORCHROI_UNROLL
      for (int t = 0; t < Tiles; ++t) tiles[t][line] = sums[t];
    }
    for (int t = 0; t < Tiles; ++t) transpose_tile(tiles[t]);
  }

  // One copy serves every storage type, which keeps the build short.
  static __attribute__((noinline)) void transpose_tile(Vec<T> (&tile)[kLanes<T>]) {
    transpose<T>(tile);
  }

  // For the boxes' gradient: see RoiAlignProblem::dots. Each line is summed by itself, and lines
  // are then added in order.

  T* dots_of(int64_t roi) const { return static_cast<T*>(problem_.dots) + roi * problem_.channels; }

  static const Vec<T>* load_grads(const Matrix& grad, Buffers& buffers) {
    Vec<T>* grads = buffers.grads.reserve(grad.columns * vectors_for<T>(grad.rows));
    load_columns<T>(grad, grads);
    return grads;
  }

  TORCHROI_INLINE Vec<T> line_dot(const Vec<T>* bins, const Vec<T>* grads, int step) const {
    Vec<T> sum{};
    for (int i = 0; i < problem_.bin_columns * step; i += step) {
      sum = multiply_add(bins[i], grads[i], sum);
    }
    return sum;
  }

  void add_dots(int64_t roi, Channels block, Span rows, const Vec<T>* bins, const Matrix& grad,
                Buffers& buffers) const {
    const Vec<T>* grads = load_grads(grad, buffers);
    const int vectors = vectors_for<T>(block.count);
    for (int v = 0; v < vectors; ++v) {
      const Channels lanes = block.part(v * kLanes<T>, kLanes<T>);
      T* dots = dots_of(roi) + lanes.first;
      Vec<T> sums = load<T>(dots, lanes.count);
      for (int line = 0; line < rows.size(); ++line) {
        const int64_t first = int64_t(line) * problem_.bin_columns * vectors + v;
        sums += line_dot(bins + first, grads + first, vectors);
      }
      store<T>(dots, sums, lanes.count);
    }
  }

  const RoiAlignProblem& problem_;
};

}  // namespace
}  // namespace torchroi
