// Every number that picks a pooling route or a thread count. `python -m benchmarks.routes` measures
// them again, by these names. They were fitted with AVX-512, and serve every instruction set.
#pragma once

#include "geometry/binning.h"
#include "geometry/sampling.h"

namespace torchroi {
namespace {

// CPU cycles for one RoI. It is set up once, and then takes one pass for each channel on the direct
// route, or for each vector of channels on the planned one.
struct RouteCost {
  double per_roi;
  double per_side;  // for each bin row and each bin column
  double per_pass;
  double per_bin;   // in each pass
  double per_read;  // in each pass; see direct_reads and planned_reads
};

struct RouteCosts {
  RouteCost direct, planned;
};

constexpr RouteCosts kAlignCosts{
    .direct = {.per_roi = 85, .per_side = 25, .per_pass = 10, .per_bin = 4, .per_read = 4},
    .planned = {.per_roi = 260, .per_side = 57, .per_pass = 85, .per_bin = 1, .per_read = 2}};
constexpr RouteCosts kAlignBackwardCosts{
    .direct = {.per_roi = 60, .per_side = 25, .per_pass = 6, .per_bin = 5, .per_read = 6},
    .planned = {.per_roi = 250, .per_side = 36, .per_pass = 30, .per_bin = 10, .per_read = 7}};
constexpr RouteCosts kPoolCosts{
    .direct = {.per_roi = 55, .per_side = 14, .per_pass = 8, .per_bin = 7, .per_read = 2.5},
    .planned = {.per_roi = 170, .per_side = 19, .per_pass = 40, .per_bin = 7, .per_read = 1.5}};

// Going back, in cycles.
constexpr double kCyclesPerStackedAdd = 20;      // an add that waits for the last one to its pixel
constexpr double kCyclesPerNarrowedValue = 0.4;  // to round a scattered sum to 16 bits
constexpr double kCyclesPerClearedValue = 0.25;  // of a map's gradient, before a scatter
constexpr double kCyclesPerBandVector = 2;       // to clear a vector of a band, and write it
constexpr double kCyclesPerArgmaxAdd = 3;        // for one output of RoIPool

// A channels-last map is staged if its pixels are this wide, and this often read on average.
constexpr int64_t kStagedPixelBytes = 2048;
constexpr double kStagedReadsPerPixel = 5;

// The planar route wants at least this many lanes of a vector for each channel.
constexpr int kPlanarAlignLanesPerChannel = 4;
constexpr int kPlanarPoolLanesPerChannel = 2;
// RoIPool's also wants bins of more than this many rows for each channel.
constexpr int kPlanarPoolRowsPerChannel = 2;

// With full vectors, a band is sparse if it has more than this many untouched pixels for each
// touched one.
constexpr double kSparseUntouchedPerTouched = 7;

// A route's cost in one call, where only the number of reads differs between RoIs.
class CallCost {
 public:
  CallCost(const RouteCost& cost, const RoiProblem& problem, int64_t passes)
      : setup_(cost.per_roi + cost.per_side * (problem.bin_rows + problem.bin_columns)),
        fixed_(passes * (cost.per_pass + cost.per_bin * problem.bin_rows * problem.bin_columns)),
        per_read_(passes * cost.per_read) {}

  double setup() const { return setup_; }
  double passes(double reads) const { return fixed_ + per_read_ * reads; }
  double total(double reads) const { return setup_ + passes(reads); }
  double reads_within(double cycles) const { return (cycles - total(0)) / per_read_; }

 private:
  double setup_, fixed_, per_read_;
};

template <class T>
TORCHROI_INLINE double samples_along(const SampledAxis<T>& axis) {
  return double(axis.bins) * axis.samples;
}

// RoIAlign's direct route visits each sample.
template <class T>
TORCHROI_INLINE double direct_reads(const PlacedRoi<T, SampledAxis<T>>& placed) {
  return samples_along(placed.y) * samples_along(placed.x);
}

// Its planned route reads each column in use once for each row tap.
template <class T>
TORCHROI_INLINE double planned_reads(const PlacedRoi<T, SampledAxis<T>>& placed) {
  const double row_taps =
      minimum(2 * samples_along(placed.y), placed.y.reach().size() + 2.0 * placed.y.bins);
  return row_taps * minimum<double>(2 * samples_along(placed.x), placed.x.reach().size());
}

// Both of RoIPool's routes read each bin's pixels, and neighbouring bins share a row or a column.
TORCHROI_INLINE double binned_reads(Span pixels, int bins) {
  return pixels.size() + bins - 1;
}

template <class T>
TORCHROI_INLINE double direct_reads(const PlacedRoi<T, BinnedAxis>& placed) {
  return binned_reads(placed.y.reach(), placed.y.bins) *
         binned_reads(placed.x.reach(), placed.x.bins);
}

template <class T>
TORCHROI_INLINE double planned_reads(const PlacedRoi<T, BinnedAxis>& placed) {
  return direct_reads(placed);
}

struct RouteCycles {
  double direct, planned;
};

// The sums of `cycles_of(placed)` over all RoIs, judged from a few evenly spaced ones.
template <class T, class Problem, class CyclesOf>
RouteCycles estimate_totals(const Problem& problem, const CyclesOf& cycles_of) {
  constexpr int64_t kMostJudged = 16;
  const int64_t count = minimum(problem.roi_count, kMostJudged);
  const double rois_per_judged = double(problem.roi_count) / count;
  RouteCycles totals{};
  for (int64_t i = 0; i < count; ++i) {
    const RouteCycles cycles = cycles_of(place_roi<T>(problem, i * problem.roi_count / count));
    totals.direct += cycles.direct * rois_per_judged;
    totals.planned += cycles.planned * rois_per_judged;
  }
  return totals;
}

// Scalar loops with no plan, for RoIs with too little work to repay one.
const Route kDirectRoute("cpu_roi_direct");

}  // namespace
}  // namespace torchroi
