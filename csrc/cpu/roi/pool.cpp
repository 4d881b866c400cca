// RoIPool forward, in two stages. The first (direct.h) shares the RoIs among threads, pools those
// with little work a pixel at a time, and plans the others' bins. The second (sweep.h) divides the
// planned RoIs by map and by channels, and finds their maxima with vectors (maxima.h).
#include "cpu/support/begin_target.h"

#include "cpu/roi/direct.h"
#include "cpu/roi/maxima.h"
#include "cpu/roi/sweep.h"

namespace torchroi {
namespace {

template <class T>
class DirectMaxima {
 public:
  TORCHROI_INLINE void pool(const RoiPoolProblem& problem, int64_t roi,
                            const PlacedRoi<T, BinnedAxis>& placed, OutputBuffer<T>& outputs) {
    const FeatureMap& map = problem.levels[0];
    Span* spans = spans_.reserve(problem.bin_rows + problem.bin_columns);
    list_bins(placed, placed.roi.finite, spans);
    const Slice<Span> bin_rows{spans, spans + problem.bin_rows};
    const Slice<Span> bin_columns{bin_rows.last, bin_rows.last + problem.bin_columns};
    const Maximum none{empty_bin_value(placed.roi), -1};
    int32_t* argmax = problem.argmax;
    if (argmax) argmax += roi * problem.channels * bin_count(problem);
    visit_floats<T>(map.data, map.dtype, [&](const auto* data) {
      for (int64_t channel = 0; channel < problem.channels; ++channel) {
        const auto* plane =
            data + placed.roi.image * map.image_stride + channel * map.channel_stride;
        for (const Span& rows : bin_rows) {
          T* value = outputs.next_row();
          for (const Span& columns : bin_columns) {
            const bool empty = rows.empty() || columns.empty();
            const Maximum best = empty ? none : maximum_in(rows, columns, plane, map);
            *value++ = best.value;
            if (argmax) *argmax++ = best.pixel;
          }
        }
      }
    });
  }

 private:
  struct Maximum {
    T value;
    int pixel;
  };

  // Which pixel wins cannot be predicted, so nothing branches on it.
  template <class S>
  static TORCHROI_INLINE Maximum maximum_in(Span rows, Span columns, const S* plane,
                                            const FeatureMap& map) {
    Maximum best{-kInfinity<T>, rows.begin * map.width + columns.begin};
    for (int y = rows.begin; y < rows.end; ++y) {
      const S* source = plane + y * map.row_stride + columns.begin * map.column_stride;
      const int end = y * map.width + columns.end;
      for (int pixel = end - columns.size(); pixel < end; ++pixel, source += map.column_stride) {
        const T value = load_one<T>(source);
        // Nothing beats the first NaN.
        if (__builtin_expect(value != value, 0)) return {value, pixel};
        best.pixel += (pixel - best.pixel) & -int(beats_number(value, best.value));
        best.value = maximum(value, best.value);
      }
    }
    return best;
  }

  Scratch<Span> spans_;
};

template <class T>
void roi_pool(const RoiPoolProblem& problem, Runtime& runtime) {
  check_image_indices<T>(problem);
  fault_in_pooled(problem, runtime, problem.pooled);
  if (problem.argmax) fault_in_pooled(problem, runtime, argmax_of(problem));
  BinPlan<T> plan(problem);
  pool_or_plan<T, DirectMaxima<T>>(problem, runtime, kPoolCosts, plan);
  const MaxPooler<T> pooler(problem, plan);
  Sweep<T, MaxPooler<T>>(problem, pooler).run(runtime, kPoolCosts.planned);
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(RoiPoolProblem, roi_pool);

}  // namespace
}  // namespace torchroi
