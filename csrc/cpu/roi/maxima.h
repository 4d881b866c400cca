// RoIPool's planned arithmetic, for sweep.h: each bin's first maximum, and the pixel that holds it.
#pragma once

#include "cpu/roi/bins.h"
#include "cpu/roi/ring.h"

namespace torchroi {
namespace {

inline Pooled argmax_of(const RoiPoolProblem& problem) {
  const int64_t bins = bin_count(problem);
  return {problem.argmax, DType::Int32, problem.channels * bins, bins, 1};
}

template <class T>
class MaxPooler {
 public:
  struct Buffers {
    Scratch<Vec<T>> values, indices;
  };

  MaxPooler(const RoiPoolProblem& problem, const BinPlan<T>& plan)
      : plan(plan), problem_(problem) {}

  // The planar loop reads a vector of pixels at a time, but then handles each column singly.
  bool prefers_planar(int64_t roi, int64_t channels) const {
    const int rows = plan.order.footprint(roi).rows.size();
    return kPlanarPoolLanesPerChannel * channels <= kLanes<T> &&
           rows > kPlanarPoolRowsPerChannel * channels * problem_.bin_rows;
  }

  // Each lane holds a channel.
  template <int Vectors, class S>
  void pool(int64_t roi, Channels block, const Window<S>& window, Buffers& buffers) const {
    const int step = bin_rows_per_step(problem_);
    Vec<T>* values = buffers.values.reserve(int64_t(step) * problem_.bin_columns * Vectors);
    Vec<T>* indices = buffers.indices.reserve(int64_t(step) * problem_.bin_columns * Vectors);
    for (int first = 0; first < problem_.bin_rows; first += step) {
      const Span rows{first, minimum(first + step, problem_.bin_rows)};
      const bool no_nan =
          problem_.argmax
              ? find_maxima<Vectors, Search::Indices>(roi, rows, window, values, indices)
              : find_maxima<Vectors, Search::Values>(roi, rows, window, values, indices);
      if (!no_nan) find_maxima<Vectors, Search::WithNan>(roi, rows, window, values, indices);
      store_columns<T>(values, pooled_matrix(problem_, problem_.pooled, roi, block, rows));
      if (!problem_.argmax) continue;
      store_columns<T>(indices, pooled_matrix(problem_, argmax_of(problem_), roi, block, rows));
    }
  }

  // Each lane holds a column. A bin row is reduced to each column's maximum, and those to bins.
  void pool_planar(int64_t roi, Channels channels, Buffers& buffers) const {
    const Footprint& footprint = plan.order.footprint(roi);
    const FeatureMap& map = problem_.levels[0];
    const int left = footprint.columns.begin;
    const int width = footprint.columns.size();
    const int vectors = vectors_for<T>(width);
    Vec<T>* maxima = buffers.values.reserve(vectors + vectors_for<T>(problem_.bin_columns));
    Vec<T>* maxima_rows = buffers.indices.reserve(vectors);
    T* results = reinterpret_cast<T*>(maxima + vectors);
    for (int64_t channel = channels.first; channel < channels.first + channels.count; ++channel) {
      for (int row = 0; row < problem_.bin_rows; ++row) {
        const Span rows = plan.rows_of(roi)[row];
        visit_floats<T>(
            pixel_address(map, footprint.image, channel, 0, left), map.dtype,
            [&](const auto* plane) { column_maxima(plane, rows, width, maxima, maxima_rows); });
        const int64_t first =
            ((roi * problem_.channels + channel) * problem_.bin_rows + row) * problem_.bin_columns;
        for (int column = 0; column < problem_.bin_columns; ++column) {
          const Span columns = rows.empty() ? Span{0, 0} : plan.columns_of(roi)[column];
          T best = columns.empty() ? plan.empty_value(roi) : -kInfinity<T>;
          int64_t best_index = columns.empty() ? -1 : std::numeric_limits<int64_t>::max();
          for (int x = columns.begin; x < columns.end; ++x) {
            const T value = reinterpret_cast<const T*>(maxima)[x - left];
            const int64_t y = int64_t(reinterpret_cast<const T*>(maxima_rows)[x - left]);
            const int64_t index = y * map.width + x;
            const bool wins = beats_at(value, index, best, best_index);
            best = wins ? value : best;
            best_index = wins ? index : best_index;
          }
          results[column] = best;
          if (problem_.argmax) problem_.argmax[first + column] = int32_t(best_index);
        }
        visit_floats<T>(problem_.pooled.data, problem_.pooled.dtype, [&](auto* output) {
          store_run(output + first, results, problem_.bin_columns);
        });
      }
    }
  }

  const BinPlan<T>& plan;

 private:
  enum class Search { Values, Indices, WithNan };

  // The first two searches use the processor's maximum, which drops NaN. They return false if the
  // sum of all that they read shows that there may have been one.
  template <int Vectors, Search How, class S>
  bool find_maxima(int64_t roi, Span bin_rows, const Window<S> window, Vec<T>* values,
                   Vec<T>* indices) const {
    const int64_t width = problem_.levels[0].width;
    const Span* column_spans = plan.columns_of(roi);
    const int bin_columns = problem_.bin_columns;
    Vec<T> total{};
    for (int row = bin_rows.begin; row < bin_rows.end; ++row) {
      const Span rows = plan.rows_of(roi)[row];
      for (int column = 0; column < bin_columns; ++column, values += Vectors, indices += Vectors) {
        const Span columns = column_spans[column];
        const bool empty = rows.empty() || columns.empty();
        Vec<T> best[Vectors];
        IntVec<T> best_index[Vectors];
        Vec<T> sums[Vectors] = {};
        TORCHROI_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          best[v] = splat<Vec<T>>(empty ? plan.empty_value(roi) : -kInfinity<T>);
          best_index[v] = splat<IntVec<T>>(empty ? -1 : rows.begin * width + columns.begin);
        }
        for (int y = rows.begin; y < rows.end; ++y) {
          const S* pixel = window.row(y) + columns.begin * window.pixel_stride;
          for (int x = columns.begin; x < columns.end; ++x, pixel += window.pixel_stride) {
            TORCHROI_UNROLL
            for (int v = 0; v < Vectors; ++v) {
              const Vec<T> value = load<T>(pixel + v * kLanes<T>);
              constexpr bool kWithNan = How == Search::WithNan;
              const auto wins = kWithNan ? beats(value, best[v]) : beats_number(value, best[v]);
              best[v] = kWithNan ? choose(wins, value, best[v]) : maximum(value, best[v]);
              best_index[v] = choose(wins, splat<IntVec<T>>(y * width + x), best_index[v]);
              sums[v] += value;
            }
          }
        }
        TORCHROI_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          values[v] = best[v];
          total += sums[v];
          if constexpr (How != Search::Values) indices[v] = Vec<T>(best_index[v]);
        }
      }
    }
    return !any_nan(total);
  }

  // Each column's first maximum, and its row.
  template <class S>
  void column_maxima(const S* plane, Span rows, int width, Vec<T>* maxima,
                     Vec<T>* maxima_rows) const {
    const FeatureMap& map = problem_.levels[0];
    for (int y = rows.begin; y < rows.end; ++y) {
      for (int x = 0, i = 0; x < width; x += kLanes<T>, ++i) {
        const Vec<T> value = load<T>(plane + y * map.row_stride + x * map.column_stride, width - x,
                                     map.column_stride);
        if (y == rows.begin) {
          maxima[i] = value;
          maxima_rows[i] = splat<Vec<T>>(T(y));
        }
        const auto wins = beats(value, maxima[i]);
        maxima[i] = wins ? value : maxima[i];
        maxima_rows[i] = wins ? splat<Vec<T>>(T(y)) : maxima_rows[i];
      }
    }
  }

  const RoiPoolProblem& problem_;
};

}  // namespace
}  // namespace torchroi
