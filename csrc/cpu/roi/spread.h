// Adds one RoI's gradient to a band. It is blend.h run backwards: column taps spread the bins over
// lines, and row taps spread each line over the band's rows. Each lane holds a channel.
#pragma once

#include "cpu/roi/taps.h"

namespace torchroi {
namespace {

// The sums for one block of channels in some rows of a map.
template <class T>
struct BandSums {
  Vec<T>* sums;  // [rows][width][vectors of the block]
  Span rows;
  int width;
};

template <class T>
class Spreader {
 public:
  struct Buffers {
    Scratch<Vec<T>> lines, bins;
  };

  Spreader(const RoiAlignProblem& problem, const TapPlan<T>& plan)
      : problem_(problem), plan_(plan) {}

  // Meanwhile it prefetches the gradient of `next_roi`.
  template <int Vectors>
  void spread(int64_t roi, int64_t next_roi, Channels block, const BandSums<T> band,
              Buffers& buffers) const {
    const RoiTaps<T> taps = plan_.taps_of(roi);
    const int bin_columns = problem_.bin_columns;
    const int step = bin_rows_per_step(problem_);
    const Span reaching = bin_rows_reaching(taps.y, band.rows);
    const int64_t line_vectors = int64_t(taps.column_count) * Vectors;
    Vec<T>* bins = buffers.bins.reserve(int64_t(step) * bin_columns * Vectors);
    Prefetcher ahead(
        pooled_matrix(problem_, problem_.pooled, next_roi, block, {0, problem_.bin_rows}),
        taps.x.of({0, bin_columns}).size() + taps.y.of(reaching).size());
    for (int first = reaching.begin; first < reaching.end; first += step) {
      const Span rows{first, minimum(first + step, reaching.end)};
      load_columns<T>(pooled_matrix(problem_, problem_.pooled, roi, block, rows), bins);
      Vec<T>* lines = buffers.lines.zeros(rows.size() * line_vectors);
      for (int column = 0; column < bin_columns; ++column) {
        for (const Tap<T>& tap : taps.x.of(column)) {
          ahead.step();
          const Vec<T> weight = splat<Vec<T>>(tap.weight);
          const Vec<T>* from = bins + column * Vectors;
          Vec<T>* to = lines + int64_t(tap.index) * Vectors;
          for (int row = 0; row < rows.size(); ++row) {
            add_scaled<Vectors>(to, weight, from);
            from += bin_columns * Vectors;
            to += line_vectors;
          }
        }
      }
      for (int row = rows.begin; row < rows.end; ++row, lines += line_vectors) {
        for (const Tap<T>& tap : taps.y.of(row)) {
          if (!band.rows.contains(tap.index)) continue;
          ahead.step();
          const Vec<T> weight = splat<Vec<T>>(tap.weight);
          Vec<T>* sums = band.sums + int64_t(tap.index - band.rows.begin) * band.width * Vectors;
          for (int i = 0; i < taps.column_count; ++i) {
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
      const Slice<Tap<T>> taps = y.of(bin);
      if (!taps.empty() && rows.overlaps({taps[0].index, taps[taps.size() - 1].index + 1})) {
        reaching = reaching.joined({bin, bin + 1});
      }
    }
    return reaching;
  }

  const RoiAlignProblem& problem_;
  const TapPlan<T>& plan_;
};

}  // namespace
}  // namespace torchroi
