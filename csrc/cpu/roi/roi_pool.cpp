// RoIPool forward.
#include "cpu/support/begin_target.h"

#include "cpu/roi/roi_pool_direct.h"
#include "cpu/roi/roi_sweep.h"

namespace torchroi {
namespace {

template <class T>
class MaxPooler {
 public:
  struct State {
    Scratch<Vec<T>> values, indices;
  };

  MaxPooler(const RoiPoolProblem& problem, Runtime& runtime) : layout(problem), problem_(problem) {
    const int64_t spans = problem.roi_count * (problem.bin_rows + problem.bin_columns);
    spans_.reserve(spans);
    finite_.reserve(problem.roi_count);
    const int threads = threads_for(runtime, 60.0 * problem.roi_count + 10.0 * spans);
    run_shares(runtime, threads, problem.roi_count, [&](int64_t begin, int64_t end) {
      for (int64_t roi = begin; roi < end; ++roi) {
        const auto placed = place_roi<T>(problem, roi);
        const bool empty = (layout.footprints[roi] = placed.footprint()).empty();
        finite_[roi] = placed.roi.finite;
        for (int i = 0; i < problem.bin_rows; ++i)
          rows_of(roi)[i] = empty ? Span{0, 0} : placed.y.bin(i);
        for (int i = 0; i < problem.bin_columns; ++i) columns_of(roi)[i] = placed.x.bin(i);
      }
    });
    layout.sort<T>(problem);
  }

  RoiLayout layout;

  double pixels_read(int64_t roi) const {
    return double(layout.footprints[roi].rows.size()) * layout.footprints[roi].columns.size();
  }
  double cycles(int64_t roi) const {
    return 100 + 2 * pixels_read(roi) + 20.0 * bin_count(problem_);
  }

  // The planar loop reads a vector of pixels at a time, but then handles each column singly.
  bool prefers_planar(int64_t roi, int64_t channels) const {
    return 2 * channels <= kLanes<T> &&
           layout.footprints[roi].rows.size() > 2 * channels * problem_.bin_rows;
  }

  template <class Visitor>
  void for_each_row(int64_t roi, const Visitor& visitor) const {
    const Span rows = layout.footprints[roi].rows;
    for (int y = rows.begin; y < rows.end; ++y) visitor(y);
  }

  template <int Vectors, class S>
  void pool(int64_t roi, Channels channels, const Window<S>& window, State& state) const {
    const int step = bin_rows_per_step(problem_);
    Vec<T>* values = state.values.reserve(int64_t(step) * problem_.bin_columns * Vectors);
    Vec<T>* indices = state.indices.reserve(int64_t(step) * problem_.bin_columns * Vectors);
    for (int first = 0; first < problem_.bin_rows; first += step) {
      const Span rows{first, minimum(first + step, problem_.bin_rows)};
      const bool no_nan =
          problem_.argmax
              ? find_maxima<Vectors, Search::Indices>(roi, rows, window, values, indices)
              : find_maxima<Vectors, Search::Values>(roi, rows, window, values, indices);
      if (!no_nan) find_maxima<Vectors, Search::WithNan>(roi, rows, window, values, indices);
      store_columns<T>(values, pooled_matrix(problem_, problem_.pooled, roi, channels, rows));
      if (problem_.argmax)
        store_columns<T>(indices, pooled_matrix(problem_, argmax(), roi, channels, rows));
    }
  }

  void pool_planar(int64_t roi, Channels channels, State& state) const {
    const Footprint& place = layout.footprints[roi];
    const FeatureMap& map = problem_.levels[0];
    const int vectors = vectors_for<T>(place.columns.size());
    Vec<T>* maxima = state.values.reserve(vectors + vectors_for<T>(problem_.bin_columns));
    Vec<T>* maxima_rows = state.indices.reserve(vectors);
    T* results = reinterpret_cast<T*>(maxima + vectors);
    for (int64_t channel = channels.first; channel < channels.first + channels.count; ++channel) {
      for (int row = 0; row < problem_.bin_rows; ++row) {
        const Span rows = rows_of(roi)[row];
        visit_storage<T>(pixel_address(map, place.image, channel, 0, place.columns.begin),
                         map.dtype, [&](const auto* plane) {
                           column_maxima(plane, rows, place.columns.size(), maxima, maxima_rows);
                         });
        const int64_t first =
            ((roi * problem_.channels + channel) * problem_.bin_rows + row) * problem_.bin_columns;
        for (int column = 0; column < problem_.bin_columns; ++column) {
          const Span columns = rows.empty() ? Span{0, 0} : columns_of(roi)[column];
          T best = columns.empty() ? empty_value(roi) : -kInfinity<T>;
          int64_t best_index = columns.empty() ? -1 : std::numeric_limits<int64_t>::max();
          for (int x = columns.begin; x < columns.end; ++x) {
            const int i = x - place.columns.begin;
            const T value = reinterpret_cast<const T*>(maxima)[i];
            const int64_t index =
                int64_t(reinterpret_cast<const T*>(maxima_rows)[i]) * map.width + x;
            const bool wins = beats(value, best) | (!beats(best, value) & (index < best_index));
            best = wins ? value : best, best_index = wins ? index : best_index;
          }
          results[column] = best;
          if (problem_.argmax) problem_.argmax[first + column] = int32_t(best_index);
        }
        visit_storage<T>(problem_.pooled.data, problem_.pooled.dtype, [&](auto* output) {
          store_run(output + first, results, problem_.bin_columns);
        });
      }
    }
  }

 private:
  Span* rows_of(int64_t roi) const {
    return &spans_[roi * (problem_.bin_rows + problem_.bin_columns)];
  }
  Span* columns_of(int64_t roi) const { return rows_of(roi) + problem_.bin_rows; }
  T empty_value(int64_t roi) const { return finite_[roi] ? T(0) : T(NAN); }
  Pooled argmax() const {
    const int64_t bins = bin_count(problem_);
    return {problem_.argmax, DType::Int32, problem_.channels * bins, bins, 1};
  }

  enum class Search { Values, Indices, WithNan };

  // The first two searches use the processor's maximum, which drops NaN, and return false if the
  // sum of all that they read shows that there may have been one.
  template <int Vectors, Search How, class S>
  bool find_maxima(int64_t roi, Span bin_rows, const Window<S> window, Vec<T>* values,
                   Vec<T>* indices) const {
    const int64_t width = problem_.levels[0].width;
    const Span* column_spans = columns_of(roi);
    const int bin_columns = problem_.bin_columns;
    Vec<T> total{};
    for (int row = bin_rows.begin; row < bin_rows.end; ++row) {
      const Span rows = rows_of(roi)[row];
      for (int column = 0; column < bin_columns; ++column, values += Vectors, indices += Vectors) {
        const Span columns = column_spans[column];
        const bool empty = rows.empty() || columns.empty();
        Vec<T> best[Vectors], sums[Vectors] = {};
        IntVec<T> best_index[Vectors];
        TORCHROI_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          best[v] = splat<Vec<T>>(empty ? empty_value(roi) : -kInfinity<T>);
          best_index[v] = splat<IntVec<T>>(empty ? -1 : rows.begin * width + columns.begin);
        }
        for (int y = rows.begin; y < rows.end; ++y) {
          const S* pixel = window.row(y) + columns.begin * window.pixel_stride;
          for (int x = columns.begin; x < columns.end; ++x, pixel += window.pixel_stride) {
            TORCHROI_UNROLL
            for (int v = 0; v < Vectors; ++v) {
              const Vec<T> value = load<T>(pixel + v * kLanes<T>);
              const auto wins = How == Search::WithNan ? beats(value, best[v]) : value > best[v];
              best[v] =
                  How == Search::WithNan ? choose(wins, value, best[v]) : maximum(value, best[v]);
              best_index[v] = choose(wins, splat<IntVec<T>>(y * width + x), best_index[v]);
              sums[v] += value;
            }
          }
        }
        TORCHROI_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          values[v] = best[v], total += sums[v];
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
        if (y == rows.begin) maxima[i] = value, maxima_rows[i] = splat<Vec<T>>(T(y));
        const auto wins = beats(value, maxima[i]);
        maxima[i] = wins ? value : maxima[i];
        maxima_rows[i] = wins ? splat<Vec<T>>(T(y)) : maxima_rows[i];
      }
    }
  }

  const RoiPoolProblem& problem_;
  Scratch<Span> spans_;
  Scratch<bool> finite_;
};

template <class T>
void roi_pool(const RoiPoolProblem& problem, Runtime& runtime) {
  if (pool_maxima_directly<T>(problem, runtime)) return;
  const MaxPooler<T> pooler(problem, runtime);
  RoiSweep<T, MaxPooler<T>>(problem, pooler).run(runtime, [&](int threads) {
    const int64_t count = problem.roi_count * problem.channels * bin_count(problem);
    fault_in(runtime, threads, problem.pooled.data, count * element_bytes(problem.pooled.dtype));
    if (problem.argmax) fault_in(runtime, threads, problem.argmax, count * sizeof(int32_t));
  });
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(RoiPoolProblem, roi_pool);

}  // namespace
}  // namespace torchroi
