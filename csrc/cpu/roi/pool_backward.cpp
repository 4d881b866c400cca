// RoIPool's gradient, which goes to each bin's argmax. That differs from channel to channel, so
// vectors are of no use: it is one scalar add for each output, divided as scatter.h says.
#include "cpu/support/begin_target.h"

#include "cpu/roi/scatter.h"

namespace torchroi {
namespace {

template <class T>
struct ArgmaxAdder {
  // An argmax outside the job's pixels is skipped, be it -1 for an empty bin or junk from a caller.
  // Inlined, its loop runs short of registers.
  template <class S>
  __attribute__((noinline)) void add(const RoiPoolProblem& problem, const ScatterJob job,
                                     const S* grad) const {
    constexpr int64_t kMostPrefetchedValues = 1024;
    constexpr int64_t kValuesPerLine = kCacheLine / sizeof(int32_t);
    const Channels channels = job.channels;
    const Matrix sums = job.sums;
    const Pooled layout = problem.pooled;
    const int64_t bins = bin_count(problem);
    // With every channel, reads are nearly in sequence and the hardware prefetches them.
    const int64_t most_prefetched = channels.count < problem.channels ? kMostPrefetchedValues : 0;
    const uint32_t pixels = uint32_t(sums.columns);
    const uint32_t first_pixel = uint32_t(job.first_pixel);
    for (int64_t i = 0; i < job.rois.size(); ++i) {
      const int64_t roi = job.rois[i];
      const int64_t rois_to_next = job.rois[minimum(i + 1, job.rois.size() - 1)] - roi;
      const int32_t* argmax = problem.argmax + (roi * problem.channels + channels.first) * bins;
      const S* grads = grad + roi * layout.roi_stride + channels.first * layout.channel_stride;
      const auto add_channels = [&](int64_t first, auto count) {
        const int32_t* indices = argmax + first * bins;
        const S* terms = grads + first * layout.channel_stride;
        T* planes = static_cast<T*>(sums.data) + first * sums.row_stride;
        const int64_t prefetched = minimum<int64_t>(count * bins, most_prefetched);
        for (int64_t k = 0; k < prefetched; k += kValuesPerLine) {
          __builtin_prefetch(indices + rois_to_next * problem.channels * bins + k, 0, 2);
          __builtin_prefetch(terms + rois_to_next * layout.roi_stride + k, 0, 2);
        }
        for (int64_t bin = 0; bin < bins; ++bin, ++indices, terms += layout.bin_stride) {
          TORCHROI_UNROLL
          for (int c = 0; c < decltype(count)::value; ++c) {
            const uint32_t pixel = uint32_t(indices[c * bins]) - first_pixel;
            if (pixel < pixels) {
              planes[c * sums.row_stride + pixel * sums.column_stride] +=
                  load_one<T>(terms + c * layout.channel_stride);
            }
          }
        }
      };
      int64_t channel = 0;
      for (; channel + kInterleavedChannels <= channels.count; channel += kInterleavedChannels) {
        add_channels(channel, std::integral_constant<int, kInterleavedChannels>{});
      }
      for (; channel < channels.count; ++channel) {
        add_channels(channel, std::integral_constant<int, 1>{});
      }
    }
  }
};

template <class T>
void roi_pool_backward(const RoiPoolProblem& problem, Runtime& runtime) {
  const double adds = double(problem.roi_count) * problem.channels * bin_count(problem);
  Scatter<T, RoiPoolProblem, ArgmaxAdder<T>>(problem).run(runtime, kCyclesPerArgmaxAdd * adds);
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(RoiPoolBackwardProblem, roi_pool_backward);

}  // namespace
}  // namespace torchroi
