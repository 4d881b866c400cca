// Backward pooling by scalar adds to one map. A task owns some channels of one image, and adds that
// image's RoIs in index order. So there are no atomics, and any thread count gives the same sums.
#pragma once

#include "cpu/roi/costs.h"
#include "cpu/roi/views.h"

namespace torchroi {
namespace {

// Some RoIs' gradients in some channels, and where to add them.
struct ScatterJob {
  Slice<int64_t> rois;
  Channels channels;
  Matrix sums;  // channels by the pixels from `first_pixel` on
  int64_t first_pixel;
};

// Neighbouring bins often add to one pixel, so this many channels take turns to hide the wait.
constexpr int kInterleavedChannels = 4;

const Route kScatterBufferRoute("cpu_roi_scatter_buffer");

// Each thread has an `Adder`, whose add(problem, job, grad) does a job.
template <class T, class Problem, class Adder>
class Scatter {
 public:
  explicit Scatter(const Problem& problem)
      : problem_(problem),
        map_(problem.levels[0]),
        pixels_(int64_t(map_.height) * map_.width),
        starts_(problem.images + 2) {
    // A counting sort by image. Placing the RoIs moves each start down by one place.
    Scratch<int64_t> images;
    images.reserve(problem.roi_count);
    for (int64_t roi = 0; roi < problem.roi_count; ++roi) {
      images[roi] = read_image_index<T>(problem, roi);
      if (images[roi] < 0) check_image_indices<T>(problem);
      ++starts_[images[roi] + 2];
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    rois_.reserve(problem.roi_count);
    for (int64_t roi = 0; roi < problem.roi_count; ++roi) rois_[starts_[images[roi] + 1]++] = roi;
  }

  // Whether every job will have all the pixels of its channels.
  static bool takes_whole_planes(const Problem& problem) {
    const FeatureMap& map = problem.levels[0];
    const int64_t channels =
        map.channel_stride == 1 ? minimum(problem.channels, kAdjacentChannels) : 1;
    return map.dtype == kDType<T> || channels * map.height * map.width <= kMostBufferValues;
  }

  void run(Runtime& runtime, double adding_cycles) const {
    const Channels all{0, problem_.channels};
    const int64_t values = problem_.images * all.count * pixels_;
    const int threads = threads_for(runtime, adding_cycles + kCyclesPerClearedValue * values);
    const int64_t task_channels = channels_in_task(threads);
    const int64_t parts = ceil_div(all.count, task_channels);
    fault_in(runtime, threads, map_.data, values * element_bytes(map_.dtype));
    run_tasks_with<ThreadMemory>(
        runtime, threads, problem_.images * parts, [&](int64_t task, ThreadMemory& memory) {
          run_task(task / parts, all.part(task % parts * task_channels, task_channels), memory);
        });
  }

 private:
  // Bounds each thread's memory.
  static constexpr int64_t kMostBufferValues = (8 << 20) / sizeof(T);
  // Tasks take this many channels of a channels-last map together, so as not to share cache lines.
  static constexpr int64_t kAdjacentChannels = 32;

  struct ThreadMemory {
    Adder adder;
    Scratch<T> buffer;
  };

  int64_t channels_in_task(int threads) const {
    constexpr int64_t kCachedValues = (512 << 10) / sizeof(T);
    constexpr int64_t kMostChannels = 256;
    const int64_t share = problem_.images * problem_.channels / threads;
    int64_t count = clamp<int64_t>(minimum(kCachedValues / pixels_, share), 1, kMostChannels);
    if (count > kInterleavedChannels) count -= count % kInterleavedChannels;
    if (map_.channel_stride != 1) return count;
    return ceil_div(count, kAdjacentChannels) * kAdjacentChannels;
  }

  bool is_contiguous(const Matrix& target) const {
    return target.column_stride == 1 || target.rows == problem_.channels;
  }

  // Sums need a buffer if the gradient's type is narrower. If a task's channels lie far apart in
  // the gradient, a buffer stays in the cache better.
  bool sums_in_buffer(const Matrix& target) const {
    if (target.dtype != kDType<T>) return true;
    if (pixels_ > kMostBufferValues / target.rows) return false;
    return kScatterBufferRoute.taken_if(!is_contiguous(target));
  }

  void run_task(int64_t image, Channels channels, ThreadMemory& memory) const {
    const Matrix target = map_matrix(map_, image, channels, 0, 0, pixels_);
    const Slice<int64_t> rois{rois_.data() + starts_[image], rois_.data() + starts_[image + 1]};
    if (rois.empty()) return fill_zeros(target);
    if (!sums_in_buffer(target)) return run_job({rois, channels, target, 0}, memory);

    // The buffer has the gradient's layout, without the gaps. If its planes are too large, it takes
    // them in parts; the task then has one channel, or its map is channels-last.
    const bool planar = target.column_stride == 1;
    const int64_t most_pixels = kMostBufferValues / channels.count;
    for (int64_t first = 0; first < pixels_; first += most_pixels) {
      const int64_t pixels = minimum(most_pixels, pixels_ - first);
      T* buffer = memory.buffer.reserve(channels.count * pixels);
      const Matrix sums{.data = buffer,
                        .dtype = kDType<T>,
                        .rows = channels.count,
                        .columns = pixels,
                        .row_stride = planar ? pixels : 1,
                        .column_stride = planar ? 1 : channels.count};
      run_job({rois, channels, sums, first}, memory);

      const int64_t runs = is_contiguous(target) ? 1 : pixels;
      const int64_t length = channels.count * pixels / runs;
      visit_floats<T>(target.data, target.dtype, [&](auto* output) {
        for (int64_t run = 0; run < runs; ++run) {
          store_run(output + (first + run) * target.column_stride, buffer + run * length, length);
        }
      });
    }
  }

  void run_job(const ScatterJob& job, ThreadMemory& memory) const {
    fill_zeros(job.sums);
    visit_floats<T>(problem_.pooled.data, problem_.pooled.dtype,
                    [&](const auto* grad) { memory.adder.add(problem_, job, grad); });
  }

  const Problem& problem_;
  const FeatureMap& map_;
  const int64_t pixels_;
  std::vector<int64_t> starts_;  // image i has rois_[starts_[i]..starts_[i + 1])
  Scratch<int64_t> rois_;
};

}  // namespace
}  // namespace torchroi
