// RoIAlign's gradient for the features: the forward's two passes, transposed.
#include "cpu/support/begin_target.h"

#include "cpu/roi/roi_align_direct.h"
#include "cpu/roi/roi_bands.h"
#include "cpu/roi/roi_taps.h"

namespace torchroi {
namespace {

template <class T>
class AlignSpreader : public TapPlan<T> {
 public:
  struct State {
    Scratch<Vec<T>> lines, bins;
  };

  using TapPlan<T>::TapPlan;

  template <int Vectors>
  void spread(int64_t roi, int64_t next_roi, Channels channels, const Band<T> band,
              State& state) const {
    const RoiTaps<T> taps = this->taps_of(roi);
    const int width = taps.column_count, bin_columns = problem_.bin_columns;
    const int step = bin_rows_per_step(problem_);
    const Span reaching = bin_rows_reaching(taps.y, band.rows);
    const int64_t line_vectors = int64_t(width) * Vectors;
    Vec<T>* bins = state.bins.reserve(int64_t(step) * bin_columns * Vectors);
    Prefetcher ahead(
        pooled_matrix(problem_, problem_.pooled, next_roi, channels, {0, problem_.bin_rows}),
        taps.x.starts[bin_columns] + taps.y.starts[reaching.end] - taps.y.starts[reaching.begin]);
    for (int first = reaching.begin; first < reaching.end; first += step) {
      const Span rows{first, minimum(first + step, reaching.end)};
      load_columns<T>(pooled_matrix(problem_, problem_.pooled, roi, channels, rows), bins);
      Vec<T>* lines = state.lines.zeros(rows.size() * line_vectors);
      for (int column = 0; column < bin_columns; ++column) {
        for (const Tap<T>*tap = taps.x.of(column), *end = taps.x.of(column + 1); tap != end;
             ++tap) {
          ahead.step();
          const Vec<T> weight = splat<Vec<T>>(tap->weight);
          const Vec<T>* from = bins + column * Vectors;
          Vec<T>* to = lines + int64_t(tap->index) * Vectors;
          for (int row = 0; row < rows.size();
               ++row, from += bin_columns * Vectors, to += line_vectors) {
            add_scaled<Vectors>(to, weight, from);
          }
        }
      }
      for (int row = rows.begin; row < rows.end; ++row, lines += line_vectors) {
        for (const Tap<T>*tap = taps.y.of(row), *end = taps.y.of(row + 1); tap != end; ++tap) {
          if (!band.rows.contains(tap->index)) continue;
          ahead.step();
          const Vec<T> weight = splat<Vec<T>>(tap->weight);
          Vec<T>* sums = band.sums + int64_t(tap->index - band.rows.begin) * band.width * Vectors;
          for (int i = 0; i < width; ++i) {
            add_scaled<Vectors>(sums + taps.columns[i] * Vectors, weight, lines + i * Vectors);
          }
        }
      }
    }
  }

 private:
  template <int Vectors>
  static TORCHROI_INLINE void add_scaled(Vec<T>* sums, Vec<T> weight, const Vec<T>* terms) {
    TORCHROI_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[v] = multiply_add(weight, terms[v], sums[v]);
  }

  Span bin_rows_reaching(const AxisTaps<T>& y, Span rows) const {
    Span reaching{0, 0};
    for (int bin = 0; bin < problem_.bin_rows; ++bin) {
      if (y.count(bin) > 0 && rows.overlaps({y.of(bin)->index, y.of(bin + 1)[-1].index + 1})) {
        reaching = reaching.joined({bin, bin + 1});
      }
    }
    return reaching;
  }

  using TapPlan<T>::problem_;
};

template <class T>
void roi_align_backward(const RoiAlignProblem& problem, Runtime& runtime) {
  if (spread_directly<T>(problem, runtime)) return;
  const AlignSpreader<T> spreader(problem, runtime);
  RoiBands<T, AlignSpreader<T>>(problem, spreader).run(runtime);
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(RoiAlignBackwardProblem, roi_align_backward);

}  // namespace
}  // namespace torchroi
