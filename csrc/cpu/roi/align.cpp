// RoIAlign forward, in two stages. The first (direct.h) shares the RoIs among threads, pools those
// with little work a sample at a time, and plans the others' taps. The second (sweep.h) divides the
// planned RoIs by map and by channels, and blends them with vectors (blend.h).
#include "cpu/support/begin_target.h"

#include "cpu/roi/blend.h"
#include "cpu/roi/direct.h"
#include "cpu/roi/samples.h"
#include "cpu/roi/sweep.h"

namespace torchroi {
namespace {

template <class T>
class DirectAlign {
 public:
  TORCHROI_INLINE void pool(const RoiAlignProblem& problem, int64_t,
                            const PlacedRoi<T, SampledAxis<T>>& placed, OutputBuffer<T>& outputs) {
    const FeatureMap& map = problem.levels[placed.roi.level];
    y_.place(placed.y, placed.roi.finite, map.row_stride);
    x_.place(placed.x, placed.roi.finite, map.column_stride);
    const T empty_sum = placed.roi.finite ? T(0) : T(NAN);
    if (problem.cap_at_one) outputs.set_ceiling(rounding_ceiling(problem, placed));
    visit_storage<T>(map.data, map.dtype, [&](const auto* data) {
      const auto* plane = data + placed.roi.image * map.image_stride;
      for (int64_t channel = 0; channel < problem.channels; ++channel) {
        pool_plane(problem, plane + channel * map.channel_stride, empty_sum, outputs);
      }
    });
  }

 private:
  template <class S>
  TORCHROI_INLINE void pool_plane(const RoiAlignProblem& problem, const S* plane, T empty_sum,
                                  OutputBuffer<T>& outputs) const {
    for (int row = 0; row < problem.bin_rows; ++row) {
      const auto ys = y_.of(row);
      T* bins = outputs.next_row();
      for (int column = 0; column < problem.bin_columns; ++column) {
        const auto xs = x_.of(column);
        T sum = empty_sum;
        for (const auto& y : ys) {
          const S* upper = plane + y.low;
          const S* lower = plane + y.high;
          T above = 0;
          T below = 0;
          for (const auto& x : xs) {
            above += x.low_weight * load_one<T>(upper + x.low) +
                     x.high_weight * load_one<T>(upper + x.high);
            below += x.low_weight * load_one<T>(lower + x.low) +
                     x.high_weight * load_one<T>(lower + x.high);
          }
          sum += y.low_weight * above + y.high_weight * below;
        }
        bins[column] = sum;
      }
    }
  }

  AxisSamples<T> y_, x_;
};

template <class T>
void roi_align(const RoiAlignProblem& problem, Runtime& runtime) {
  check_image_indices<T>(problem);
  if (problem.dots) {
    memset(problem.dots, 0, problem.roi_count * problem.channels * sizeof(T));
  } else {
    fault_in_pooled(problem, runtime, problem.pooled);
  }
  TapPlan<T> plan(problem);
  if (problem.moving_axis == MovingAxis::None) {
    pool_or_plan<T, DirectAlign<T>>(problem, runtime, kAlignCosts, plan);
  } else {
    plan.add_every_roi(runtime, kAlignCosts.planned);
  }
  const AlignPooler<T> pooler(problem, plan);
  Sweep<T, AlignPooler<T>>(problem, pooler).run(runtime, kAlignCosts.planned);
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(RoiAlignProblem, roi_align);

}  // namespace
}  // namespace torchroi
