// Backward pooling by scalar adds to one map. A task owns some channels of one image and scatters
// its RoIs in index order: no atomics, and the same sums with any thread count.
#pragma once

#include "cpu/roi/roi_layout.h"

namespace torchroi {
namespace {

struct ScatterBlock {
  const int64_t* rois;
  int64_t roi_count;
  Channels channels;
  int64_t first_pixel;
  Matrix sums;  // channels by pixels
};

// Each thread has an `Adder`, which provides add(problem, block, grad).
template <class T, class Problem, class Adder>
class RoiScatter {
 public:
  explicit RoiScatter(const Problem& problem)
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

  // Whether every block will have all of its pixels at once.
  static bool takes_whole_planes(const Problem& problem) {
    const FeatureMap& map = problem.levels[0];
    const int64_t channels =
        map.channel_stride == 1 ? minimum(problem.channels, kLineOfChannels) : 1;
    return map.dtype == kDType<T> ||
           channels * map.height * map.width <= kMostScratch / int64_t(sizeof(T));
  }

  void run(Runtime& runtime, double cycles_per_roi) const {
    constexpr int64_t kMostSums = (512 << 10) / sizeof(T);
    const int64_t channels = problem_.channels, planes = problem_.images * channels;
    const int threads =
        threads_for(runtime, cycles_per_roi * problem_.roi_count + planes * pixels_ / 4.0);
    int64_t block = clamp<int64_t>(minimum(kMostSums / pixels_, planes / threads), 1, 256);
    if (block > 4) block -= block % 4;
    if (map_.channel_stride == 1) block = ceil_div(block, kLineOfChannels) * kLineOfChannels;
    const int64_t blocks = ceil_div(channels, block);
    fault_in(runtime, threads, map_.data, planes * pixels_ * element_bytes(map_.dtype));
    run_tasks_with<State>(
        runtime, threads, problem_.images * blocks, [&](int64_t task, State& state) {
          const int64_t first = task % blocks * block;
          run_block(task / blocks, {first, minimum(block, channels - first)}, state);
        });
  }

 private:
  struct State {
    Adder adder;
    Scratch<T> sums;
  };

  void run_block(int64_t image, Channels channels, State& state) const {
    const Matrix target = map_matrix(map_, image, channels, 0, 0, pixels_);
    if (starts_[image] == starts_[image + 1]) return fill_zeros(target);
    const bool planar = target.column_stride == 1,
               dense = planar || channels.count == problem_.channels;
    const int64_t most_pixels = kMostScratch / sizeof(T) / channels.count;
    // Sums go straight into the gradient, unless it is narrower than they are or a compact copy
    // would stay in the cache better.
    if (map_.dtype == kDType<T> && (dense || pixels_ > most_pixels))
      return scatter(image, channels, 0, target, state);
    for (int64_t first = 0; first < pixels_; first += most_pixels) {
      const int64_t pixels = minimum(most_pixels, pixels_ - first);
      T* sums = state.sums.reserve(channels.count * pixels);
      scatter(image, channels, first,
              {sums, kDType<T>, channels.count, pixels, planar ? pixels : 1,
               planar ? 1 : channels.count},
              state);
      // Planar blocks of several channels are small, so theirs is always the only pass.
      const int64_t runs = dense ? 1 : pixels, length = channels.count * pixels / runs;
      visit_storage<T>(target.data, target.dtype, [&](auto* output) {
        output += first * target.column_stride;
        for (int64_t run = 0; run < runs; ++run, sums += length, output += target.column_stride)
          store_run(output, sums, length);
      });
    }
  }

  // Sets `sums`, whose columns are the pixels from `first_pixel` on.
  void scatter(int64_t image, Channels channels, int64_t first_pixel, const Matrix& sums,
               State& state) const {
    fill_zeros(sums);
    const ScatterBlock block{&rois_[starts_[image]], starts_[image + 1] - starts_[image], channels,
                             first_pixel, sums};
    visit_storage<T>(problem_.pooled.data, problem_.pooled.dtype,
                     [&](const auto* grad) { state.adder.add(problem_, block, grad); });
  }

  static constexpr int64_t kMostScratch = 8 << 20, kLineOfChannels = 32;
  const Problem& problem_;
  const FeatureMap& map_;
  const int64_t pixels_;
  std::vector<int64_t> starts_;  // image i has rois_[starts_[i]..starts_[i + 1])
  Scratch<int64_t> images_, rois_;
};

}  // namespace
}  // namespace torchroi
