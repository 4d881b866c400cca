// RoIPool's gradient, which goes to each bin's argmax.
#include "cpu/support/begin_target.h"

#include "cpu/roi/roi_scatter.h"
#include "ops/roi_pool/problem.h"

namespace torchroi {
namespace {

template <class T>
struct ArgmaxAdder {
  // Any other argmax is skipped, be it -1 for an empty bin or junk from a direct call.
  template <class S>
  void add(const RoiPoolProblem& problem, const ScatterBlock block, const S* grad) const {
    const Channels channels = block.channels;
    const Matrix sums = block.sums;
    const Pooled layout = problem.pooled;
    const int64_t bins = bin_count(problem);
    // With every channel, reads are nearly in sequence and the hardware prefetches them.
    const int64_t most_prefetched = channels.count < problem.channels ? 1024 : 0;
    const uint32_t pixels = uint32_t(sums.columns), first_pixel = uint32_t(block.first_pixel);
    for (int64_t i = 0; i < block.roi_count; ++i) {
      const int64_t roi = block.rois[i];
      const int32_t* argmax = problem.argmax + (roi * problem.channels + channels.first) * bins;
      const S* grads = grad + roi * layout.roi_stride + channels.first * layout.channel_stride;
      const int64_t ahead = block.rois[minimum(i + 1, block.roi_count - 1)] - roi;
      // Neighbouring bins often add to one pixel, so several channels take turns to hide the wait.
      const auto add_channels = [&](int64_t first, auto together) {
        for (int64_t k = 0; k < minimum<int64_t>(together * bins, most_prefetched);
             k += kCacheLine / 4) {
          __builtin_prefetch(argmax + (ahead * problem.channels + first) * bins + k, 0, 2);
          __builtin_prefetch(grads + ahead * layout.roi_stride + first * layout.channel_stride + k,
                             0, 2);
        }
        const int32_t* indices = argmax + first * bins;
        const S* terms = grads + first * layout.channel_stride;
        T* planes = static_cast<T*>(sums.data) + first * sums.row_stride;
        for (int64_t bin = 0; bin < bins; ++bin, ++indices, terms += layout.bin_stride) {
          TORCHROI_UNROLL
          for (int c = 0; c < decltype(together)::value; ++c) {
            const uint32_t pixel = uint32_t(indices[c * bins]) - first_pixel;
            if (pixel < pixels)
              planes[c * sums.row_stride + pixel * sums.column_stride] +=
                  load_one<T>(terms + c * layout.channel_stride);
          }
        }
      };
      int64_t channel = 0;
      for (; channel + 4 <= channels.count; channel += 4)
        add_channels(channel, std::integral_constant<int, 4>{});
      for (; channel < channels.count; ++channel)
        add_channels(channel, std::integral_constant<int, 1>{});
    }
  }
};

template <class T>
void roi_pool_backward(const RoiPoolProblem& problem, Runtime& runtime) {
  RoiScatter<T, RoiPoolProblem, ArgmaxAdder<T>>(problem).run(
      runtime, 3.0 * problem.channels * bin_count(problem));
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(RoiPoolBackwardProblem, roi_pool_backward);

}  // namespace
}  // namespace torchroi
