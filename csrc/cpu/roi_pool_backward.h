// RoIPool's gradient. A task owns some channels of one image and scatters its RoIs in index order:
// no atomics, and the same sums with any thread count.
#pragma once

#include "roi_layout.h"

namespace torchroi {
namespace {

template <class T>
class ArgmaxScatter {
 public:
  explicit ArgmaxScatter(const RoiPoolProblem& problem)
      : problem_(problem),
        map_(problem.levels[0]),
        pixels_(int64_t(map_.height) * map_.width),
        starts_(problem.images + 2) {
    int64_t* images = images_.reserve(problem.roi_count);
    for (int64_t roi = 0; roi < problem.roi_count; ++roi) {
      images[roi] = read_image_index<T>(problem, roi);
      if (images[roi] < 0) refuse_image_index<T>(problem, roi);
      ++starts_[images[roi] + 2];
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    rois_.reserve(problem.roi_count);
    for (int64_t roi = 0; roi < problem.roi_count; ++roi) rois_[starts_[images[roi] + 1]++] = roi;
  }

  void run(Runtime& runtime) const {
    constexpr int64_t kMostSums = (512 << 10) / sizeof(T), kLineOfChannels = 32;
    const int64_t channels = problem_.channels, planes = problem_.images * channels;
    const int threads =
        threads_for(runtime, 3.0 * problem_.roi_count * channels * bin_count(problem_) +
                                 planes * pixels_ / 4.0);
    int64_t block = clamp<int64_t>(minimum(kMostSums / pixels_, planes / threads), 1, 256);
    if (block > 4) block -= block % 4;
    if (map_.channel_stride == 1) block = ceil_div(block, kLineOfChannels) * kLineOfChannels;
    const int64_t blocks = ceil_div(channels, block);
    fault_in(runtime, threads, map_.data, planes * pixels_ * element_bytes(map_.dtype));
    run_tasks_with<Scratch<T>>(
        runtime, threads, problem_.images * blocks, [&](int64_t task, Scratch<T>& scratch) {
          const int64_t first = task % blocks * block;
          run_block(task / blocks, {first, minimum(block, channels - first)}, scratch);
        });
  }

 private:
  void run_block(int64_t image, Channels channels, Scratch<T>& scratch) const {
    const Matrix target = map_matrix(map_, image, channels, 0, 0, pixels_);
    if (starts_[image] == starts_[image + 1]) return fill_zeros(target);
    const bool planar = target.column_stride == 1,
               dense = planar || channels.count == problem_.channels;
    const int64_t most_pixels = kMostScratch / sizeof(T) / channels.count;
    // Sums go straight into the gradient, unless it is narrower than they are or a compact copy
    // would stay in the cache better.
    if (map_.dtype == kDType<T> && (dense || pixels_ > most_pixels))
      return scatter(image, channels, 0, target);
    for (int64_t first = 0; first < pixels_; first += most_pixels) {
      const int64_t pixels = minimum(most_pixels, pixels_ - first);
      T* sums = scratch.reserve(channels.count * pixels);
      scatter(image, channels, first,
              {sums, kDType<T>, channels.count, pixels, planar ? pixels : 1,
               planar ? 1 : channels.count});
      // Planar blocks of several channels are small, so theirs is always the only pass.
      const int64_t runs = dense ? 1 : pixels, length = channels.count * pixels / runs;
      visit_storage<T>(target.data, target.dtype, [&](auto* output) {
        output += first * target.column_stride;
        for (int64_t run = 0; run < runs; ++run, sums += length, output += target.column_stride) {
          for (int64_t i = 0; i < length; i += kLanes<T>)
            store<T>(output + i, load<T>(sums + i, length - i), length - i);
        }
      });
    }
  }

  // Sets `sums`, whose columns are the pixels from `first_pixel` on.
  void scatter(int64_t image, Channels channels, uint32_t first_pixel, const Matrix& sums) const {
    fill_zeros(sums);
    visit_storage<T>(problem_.pooled.data, problem_.pooled.dtype,
                     [&](const auto* grad) { add_rois(image, channels, first_pixel, grad, sums); });
  }

  // Any other argmax is skipped, be it -1 for an empty bin or junk from a direct call.
  template <class S>
  void add_rois(int64_t image, Channels channels, uint32_t first_pixel, const S* grad,
                const Matrix sums) const {
    const Pooled layout = problem_.pooled;
    const int64_t bins = bin_count(problem_);
    // With every channel, reads are nearly in sequence and the hardware prefetches them.
    const int64_t most_prefetched = channels.count < problem_.channels ? 1024 : 0;
    const uint32_t pixels = uint32_t(sums.columns);
    for (int64_t i = starts_[image]; i < starts_[image + 1]; ++i) {
      const int64_t roi = rois_[i];
      const int32_t* argmax = problem_.argmax + (roi * problem_.channels + channels.first) * bins;
      const S* grads = grad + roi * layout.roi_stride + channels.first * layout.channel_stride;
      const int64_t ahead = rois_[minimum(i + 1, starts_[image + 1] - 1)] - roi;
      // Neighbouring bins often add to one pixel, so several channels take turns to hide the wait.
      const auto add_channels = [&](int64_t first, auto together) {
        for (int64_t k = 0; k < minimum<int64_t>(together * bins, most_prefetched);
             k += kCacheLine / 4) {
          __builtin_prefetch(argmax + (ahead * problem_.channels + first) * bins + k, 0, 2);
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

  static constexpr int64_t kMostScratch = 8 << 20;
  const RoiPoolProblem& problem_;
  const FeatureMap& map_;
  const int64_t pixels_;
  std::vector<int64_t> starts_;  // image i has rois_[starts_[i]..starts_[i + 1])
  Scratch<int64_t> images_, rois_;
};

template <class T>
void roi_pool_backward(const RoiPoolProblem& problem, Runtime& runtime) {
  ArgmaxScatter<T>(problem).run(runtime);
}

}  // namespace
}  // namespace torchroi
