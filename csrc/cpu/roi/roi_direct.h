// Note [Direct pooling]
// Planning and sorting a RoI takes a few hundred cycles, and a vector of channels is wasted on one
// or two. Where a RoI has too little work to repay that, scalar loops go straight through the RoIs.
// The choice never depends on the number of threads, and so neither does the rounding.
#pragma once

#include "cpu/roi/roi_layout.h"
#include "geometry/binning.h"
#include "geometry/sampling.h"

namespace torchroi {
namespace {

// The constants behind these are fitted to timings of the sweep's cases, with AVX-512.
struct RoiCycles {
  double direct, planned;

  bool favour_direct() const { return direct < planned; }
};

// The mean of `estimate(placed)` over a few RoIs.
template <class T, class Problem, class Estimate>
RoiCycles mean_cycles(const Problem& problem, const Estimate& estimate) {
  const int64_t count = minimum<int64_t>(problem.roi_count, 16);
  RoiCycles mean{};
  for (int64_t i = 0; i < count; ++i) {
    const RoiCycles cycles = estimate(place_roi<T>(problem, i * problem.roi_count / count));
    mean.direct += cycles.direct / count, mean.planned += cycles.planned / count;
  }
  return mean;
}

// Collects consecutive outputs, to convert them a vector at a time.
template <class T>
class OutputRun {
 public:
  OutputRun(const Pooled& output, int64_t first) : output_(output), next_(first) {}
  ~OutputRun() { flush(); }

  TORCHROI_INLINE void push(T value) {
    values_[count_++] = value;
    if (count_ == kCapacity) flush();
  }

 private:
  static constexpr int kCapacity = 256;

  void flush() {
    visit_storage<T>(output_.data, output_.dtype,
                     [&](auto* data) { store_run(data + next_, values_, count_); });
    next_ += std::exchange(count_, 0);
  }

  const Pooled& output_;
  int64_t next_, count_ = 0;
  T values_[kCapacity];
};

// Each thread has a `Pooler`, which provides:
//   place(placed, map)
//   pool(problem, plane, first_output, outputs)      one channel of that RoI
template <class T, class Pooler, class Problem>
void pool_directly(const Problem& problem, Runtime& runtime, double cycles_per_roi) {
  // Checked first, so that the error names the same index with any number of threads.

  for (int64_t roi = 0; roi < problem.roi_count; ++roi) {
    if (read_image_index<T>(problem, roi) < 0) refuse_image_index<T>(problem, roi);
  }
  const int threads = threads_for(runtime, cycles_per_roi * problem.roi_count);
  const int64_t channels = problem.channels, bins = bin_count(problem);
  run_shares(runtime, threads, problem.roi_count * channels, [&](int64_t index, int64_t end) {
    Pooler pooler;
    OutputRun<T> outputs(problem.pooled, index * bins);
    for (int64_t roi = index / channels; index < end; ++roi) {
      const auto placed = place_roi<T>(problem, roi);
      const FeatureMap& map = problem.levels[placed.roi.level];
      pooler.place(placed, map);
      visit_storage<T>(map.data, map.dtype, [&](const auto* data) {
        data += placed.roi.image * map.image_stride;
        for (const int64_t last = minimum(end, (roi + 1) * channels); index < last; ++index)
          pooler.pool(problem, data + (index - roi * channels) * map.channel_stride, index * bins,
                      outputs);
      });
    }
  });
}

}  // namespace
}  // namespace torchroi
