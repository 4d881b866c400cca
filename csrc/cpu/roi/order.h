// The planned RoIs in order of level, image and top row, so that a task can move down one map and
// meet each pixel while it is still in the cache.
#pragma once

#include "cpu/roi/costs.h"
#include "cpu/roi/views.h"
#include "cpu/support/sort.h"

namespace torchroi {
namespace {

using Rois = Slice<uint32_t>;

// The RoIs on one image of one level.
struct RoiGroup {
  int level;
  int64_t image;
  Rois rois;
};

class RoiOrder {
 public:
  explicit RoiOrder(const RoiProblem& problem) : problem_(problem) {
    footprints_.reserve(problem.roi_count);
    added_.zeros(problem.roi_count);
  }

  // Threads may add different RoIs at once.
  TORCHROI_INLINE void add(int64_t roi, Footprint footprint) {
    if (footprint.empty()) footprint.rows = footprint.columns = {0, 0};
    footprints_[roi] = footprint;
    added_[roi] = true;
  }

  // Call this once, after the last `add`.
  void sort() {
    const int64_t count = std::count(added_.data(), added_.data() + problem_.roi_count, true);
    if (count == 0) return;
    Scratch<Entry> entries;
    Entry* entry = entries.reserve(count);
    for (int64_t roi = 0; roi < problem_.roi_count; ++roi) {
      if (added_[roi]) *entry++ = roi;
    }
    int tallest = 0;
    for (int level = 0; level < problem_.level_count; ++level) {
      tallest = maximum(tallest, problem_.levels[level].height);
    }
    Sorter().sort_by(entries.data(), count, [&](uint32_t roi) {
      return map_number(roi) * tallest + footprints_[roi].rows.begin;
    });

    uint32_t* sorted = sorted_.reserve(count);
    rois_ = {sorted, sorted + count};
    for (int64_t i = 0; i < count; ++i) {
      sorted[i] = index_of(entries[i]);
      if (i == 0 || map_number(sorted[i]) != map_number(sorted[i - 1])) {
        const Footprint& first = footprints_[sorted[i]];
        groups_.push_back({first.level, first.image, {sorted + i, sorted + i}});
      }
      ++groups_.back().rois.last;
    }
  }

  const Footprint& footprint(int64_t roi) const { return footprints_[roi]; }
  Rois rois() const { return rois_; }
  const std::vector<RoiGroup>& groups() const { return groups_; }

 private:
  int64_t map_number(uint32_t roi) const {
    return footprints_[roi].level * problem_.images + footprints_[roi].image;
  }

  const RoiProblem& problem_;
  Scratch<Footprint> footprints_;
  Scratch<bool> added_;
  Scratch<uint32_t> sorted_;
  Rois rois_{};
  std::vector<RoiGroup> groups_;
};

// A plan holds what each planned RoI reads, for all channels to share. TapPlan and BinPlan provide:
//   order                        a RoiOrder
//   start(threads)               comes first
//   add(thread, roi, placed)     plans one RoI
//   reads(roi)                   what one pass reads, counting repeats
//   pixels_read(roi)             the same without repeats
//   for_each_row(roi, visitor)   the rows that it reads

// The cycles that all passes over a plan's RoIs will take.
template <class T, class Plan>
double planned_cycles(const RoiProblem& problem, const Plan& plan, const RouteCost& route_cost) {
  const CallCost cost(route_cost, problem, vectors_for<T>(problem.channels));
  double cycles = 0;
  for (const uint32_t roi : plan.order.rois()) cycles += cost.passes(plan.reads(roi));
  return cycles;
}

// Calls `run(thread, begin, end)` on an even share of the RoIs for each thread, to fill `plan`.
template <class Plan, class Run>
void fill_plan(const RoiProblem& problem, Runtime& runtime, double cycles, Plan& plan,
               const Run& run) {
  const int threads = threads_for(runtime, cycles);
  plan.start(threads);
  std::atomic<int> next_thread{0};
  run_shares(runtime, threads, problem.roi_count,
             [&](int64_t begin, int64_t end) { run(next_thread++, begin, end); });
  plan.order.sort();
}

}  // namespace
}  // namespace torchroi
