// The first stage of forward pooling. Each thread takes an even share of the RoIs, in index order,
// and either pools a RoI on the spot with scalar loops, or adds it to the plan for sweep.h.
//
// Planning and sorting a RoI takes a few hundred cycles, and a vector is wasted on one or two
// channels, so small jobs are quicker direct. RoIAlign's two routes round differently. The choice
// therefore looks at one RoI alone, whose bits then depend neither on the others nor on threads.
#pragma once

#include "cpu/roi/order.h"

namespace torchroi {
namespace {

// Collects the direct route's outputs, to convert and store them a vector at a time.
template <class T>
class OutputBuffer {
 public:
  explicit OutputBuffer(const RoiProblem& problem) : problem_(problem) {
    values_.reserve(kValuesPerFlush + problem.bin_columns);
  }
  ~OutputBuffer() { flush(); }

  // The next value will be element `index` of the output.
  TORCHROI_INLINE void move_to(int64_t index) {
    if (index == first_ + count_) return;
    flush();
    first_ = index;
  }

  // The next values will be `capped` with this ceiling.
  TORCHROI_INLINE void set_ceiling(T ceiling) {
    if (ceiling == ceiling_) return;
    flush();
    ceiling_ = ceiling;
  }

  // Where to write the next row of bins.
  TORCHROI_INLINE T* next_row() {
    if (count_ >= kValuesPerFlush) flush();
    T* row = values_.data() + count_;
    count_ += problem_.bin_columns;
    return row;
  }

 private:
  static constexpr int64_t kValuesPerFlush = 256;

  __attribute__((noinline)) void flush() {
    visit_floats<T>(problem_.pooled.data, problem_.pooled.dtype, [&](auto* data) {
      for (int64_t i = 0; i < count_; i += kLanes<T>) {
        const Vec<T> values = load<T>(values_.data() + i, count_ - i);
        store<T>(data + first_ + i, capped(values, ceiling_), count_ - i);
      }
    });
    first_ += std::exchange(count_, 0);
  }

  const RoiProblem& problem_;
  Scratch<T> values_;
  int64_t first_ = 0;
  int64_t count_ = 0;
  T ceiling_ = 1;
};

template <class T>
class RouteChoice {
 public:
  RouteChoice(const RoiProblem& problem, const RouteCosts& costs)
      : direct(costs.direct, problem, problem.channels),
        planned(costs.planned, problem, vectors_for<T>(problem.channels)),
        surely_direct_reads_(direct.reads_within(planned.total(0))) {}

  template <class Placed>
  TORCHROI_INLINE bool goes_direct(const Placed& placed) const {
    const double reads = direct_reads(placed);
    // The first test only saves time, on the smallest RoIs.
    return kDirectRoute.taken_if(reads < surely_direct_reads_ ||
                                 direct.total(reads) < planned.total(planned_reads(placed)));
  }

  const CallCost direct, planned;

 private:
  const double surely_direct_reads_;
};

// Each thread has a `Direct`, whose pool(problem, roi, placed, outputs) writes all of a RoI's
// values.
template <class T, class Direct, class Problem, class Plan>
void pool_or_plan(const Problem& problem, Runtime& runtime, const RouteCosts& costs, Plan& plan) {
  const int64_t roi_values = problem.channels * bin_count(problem);
  const RouteChoice<T> choice(problem, costs);
  const RouteCycles totals = estimate_totals<T>(problem, [&](const auto& placed) {
    if (!choice.goes_direct(placed)) return RouteCycles{0, choice.planned.setup()};
    return RouteCycles{choice.direct.total(direct_reads(placed)), 0};
  });
  const double cycles = totals.direct + totals.planned;
  fill_plan(problem, runtime, cycles, plan, [&](int thread, int64_t begin, int64_t end) {
    Direct pooler;
    OutputBuffer<T> outputs(problem);
    for (int64_t roi = begin; roi < end; ++roi) {
      const auto placed = place_roi<T>(problem, roi);
      if (choice.goes_direct(placed)) {
        outputs.move_to(roi * roi_values);
        pooler.pool(problem, roi, placed, outputs);
      } else {
        plan.add(thread, roi, placed);
      }
    }
  });
}

}  // namespace
}  // namespace torchroi
