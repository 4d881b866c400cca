// RoIAlign's gradient for the features. Calls with little work for each RoI scatter it a sample at
// a time, divided by image and channels (scatter.h). Others plan every RoI's taps and add them with
// vectors, divided by bands of rows (bands.h). A pixel sums many RoIs, so one route takes them all.
#include "cpu/support/begin_target.h"

#include "cpu/roi/bands.h"
#include "cpu/roi/samples.h"
#include "cpu/roi/scatter.h"

namespace torchroi {
namespace {

template <class T>
class SampleAdder {
 public:
  // `job` has all the pixels of its channels.
  template <class S>
  void add(const RoiAlignProblem& problem, const ScatterJob& job, const S* grad) {
    const Pooled& layout = problem.pooled;
    const int64_t pixel_stride = job.sums.column_stride;
    for (const int64_t roi : job.rois) {
      const auto placed = place_roi<T>(problem, roi);
      y_.place(placed.y, placed.roi.finite, pixel_stride * problem.levels[0].width);
      x_.place(placed.x, placed.roi.finite, pixel_stride);
      const S* grads = grad + roi * layout.roi_stride + job.channels.first * layout.channel_stride;
      for (int64_t channel = 0; channel < job.channels.count; ++channel) {
        add_plane(problem, grads + channel * layout.channel_stride,
                  static_cast<T*>(job.sums.data) + channel * job.sums.row_stride);
      }
    }
  }

 private:
  template <class S>
  TORCHROI_INLINE void add_plane(const RoiAlignProblem& problem, const S* grad, T* plane) const {
    for (int row = 0; row < problem.bin_rows; ++row) {
      const auto ys = y_.of(row);
      for (int column = 0; column < problem.bin_columns; ++column) {
        const auto xs = x_.of(column);
        const T value = load_one<T>(grad);
        grad += problem.pooled.bin_stride;
        for (const auto y : ys) {
          T* upper = plane + y.low;
          T* lower = plane + y.high;
          const T above = y.low_weight * value;
          const T below = y.high_weight * value;
          for (const auto x : xs) {
            upper[x.low] += x.low_weight * above;
            upper[x.high] += x.high_weight * above;
            lower[x.low] += x.low_weight * below;
            lower[x.high] += x.high_weight * below;
          }
        }
      }
    }
  }

  AxisSamples<T> y_, x_;
};

template <class T>
using SampleScatter = Scatter<T, RoiAlignProblem, SampleAdder<T>>;

// Whether to take the direct route. If so, `cycles` is what it will cost.
template <class T>
bool scatters_directly(const RoiAlignProblem& problem, double& cycles) {
  if (problem.level_count > 1 || problem.roi_count == 0) return false;
  if (!SampleScatter<T>::takes_whole_planes(problem)) return false;

  const FeatureMap& map = problem.levels[0];
  const double values = double(problem.images) * problem.channels * map.height * map.width;
  const CallCost direct(kAlignBackwardCosts.direct, problem, problem.channels);
  const CallCost planned(kAlignBackwardCosts.planned, problem, vectors_for<T>(problem.channels));
  const double narrowing = map.dtype == kDType<T> ? 0 : kCyclesPerNarrowedValue * values;
  const auto [direct_cycles, planned_cycles] = estimate_totals<T>(problem, [&](const auto& placed) {
    const double samples = direct_reads(placed);
    const double pixels = double(placed.y.reach().size()) * placed.x.reach().size();
    const double waiting = kCyclesPerStackedAdd * problem.channels * samples / pixels;
    return RouteCycles{direct.total(samples) + waiting, planned.total(planned_reads(placed))};
  });
  cycles = direct_cycles + narrowing;
  return kDirectRoute.taken_if(cycles < planned_cycles);
}

template <class T>
void roi_align_backward(const RoiAlignProblem& problem, Runtime& runtime) {
  if (double cycles = 0; scatters_directly<T>(problem, cycles)) {
    return SampleScatter<T>(problem).run(runtime, cycles);
  }
  check_image_indices<T>(problem);
  TapPlan<T> plan(problem);
  plan.add_every_roi(runtime, kAlignBackwardCosts.planned);
  BandedGradient<T>(problem, plan).run(runtime);
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(RoiAlignBackwardProblem, roi_align_backward);

}  // namespace
}  // namespace torchroi
