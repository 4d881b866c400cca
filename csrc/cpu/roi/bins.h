// RoIPool's plan: each RoI's bin edges, worked out once and shared by all channels.
#pragma once

#include "cpu/roi/order.h"

namespace torchroi {
namespace {

// Writes the rows of each bin row, and then the columns of each bin column. Unless the RoI `reads`
// the map, every bin is empty.
template <class T>
TORCHROI_INLINE void list_bins(const PlacedRoi<T, BinnedAxis>& placed, bool reads, Span* spans) {
  for (int i = 0; i < placed.y.bins; ++i) *spans++ = reads ? placed.y.bin(i) : Span{0, 0};
  for (int i = 0; i < placed.x.bins; ++i) *spans++ = placed.x.bin(i);
}

// The value of a bin that has no pixels.
template <class T>
TORCHROI_INLINE T empty_bin_value(const Roi<T>& roi) {
  return roi.finite ? T(0) : T(NAN);
}

// See order.h for what a plan provides.
template <class T>
class BinPlan {
 public:
  explicit BinPlan(const RoiPoolProblem& problem) : order(problem), problem_(problem) {
    spans_.reserve(problem.roi_count * (problem.bin_rows + problem.bin_columns));
    empty_values_.reserve(problem.roi_count);
  }

  void start(int) {}

  TORCHROI_INLINE void add(int, int64_t roi, const PlacedRoi<T, BinnedAxis>& placed) {
    const Footprint footprint = placed.footprint();
    list_bins(placed, !footprint.empty(), rows_of(roi));
    empty_values_[roi] = empty_bin_value(placed.roi);
    order.add(roi, footprint);
  }

  Span* rows_of(int64_t roi) const {
    return &spans_[roi * (problem_.bin_rows + problem_.bin_columns)];
  }
  Span* columns_of(int64_t roi) const { return rows_of(roi) + problem_.bin_rows; }
  T empty_value(int64_t roi) const { return empty_values_[roi]; }

  double reads(int64_t roi) const {
    const Footprint& footprint = order.footprint(roi);
    return binned_reads(footprint.rows, problem_.bin_rows) *
           binned_reads(footprint.columns, problem_.bin_columns);
  }

  double pixels_read(int64_t roi) const {
    return double(order.footprint(roi).rows.size()) * order.footprint(roi).columns.size();
  }

  template <class Visitor>
  void for_each_row(int64_t roi, const Visitor& visitor) const {
    const Span rows = order.footprint(roi).rows;
    for (int y = rows.begin; y < rows.end; ++y) visitor(y);
  }

  RoiOrder order;

 private:
  const RoiPoolProblem& problem_;
  Scratch<Span> spans_;
  Scratch<T> empty_values_;
};

}  // namespace
}  // namespace torchroi
