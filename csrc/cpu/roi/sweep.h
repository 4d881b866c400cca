// The second stage of forward pooling, for the planned RoIs. A task takes some channels of some
// RoIs on one map, from the top of the map down. No two tasks write the same output.
//
// The vector loops want a channel in each lane. A task reads its map in one of three ways, which
// all give the same bits:
//  - In place. A channels-last map has its channels side by side already. This way takes whole
//    vectors of channels, and leaves any others to the next two.
//  - Staged. Any other map is transposed as the task moves down it; see ring.h.
//  - Planar. With very few channels most lanes would be idle, so they run along a row of one
//    channel instead. This way also takes RoIs too large for a ring.
#pragma once

#include "cpu/roi/ring.h"

namespace torchroi {
namespace {

const Route kInPlaceRoute("cpu_roi_in_place");
const Route kPlanarRoute("cpu_roi_planar");

// The sweep's threads write to the same pages. This overwrites, so it must come before any result.
inline void fault_in_pooled(const RoiProblem& problem, Runtime& runtime, const Pooled& pooled) {
  const int64_t values = problem.roi_count * problem.channels * bin_count(problem);
  fault_in(runtime, threads_for(runtime, values), pooled.data,
           values * element_bytes(pooled.dtype));
}

// The arithmetic is the `Pooler`'s, which provides:
//   plan                                          see order.h
//   Buffers                                       scratch memory for one thread
//   pool<Vectors>(roi, block, window, buffers)    in place or staged
//   pool_planar(roi, channels, buffers)
//   prefers_planar(roi, channel_count)
template <class T, class Pooler>
class Sweep {
 public:
  Sweep(const RoiProblem& problem, const Pooler& pooler)
      : problem_(problem), pooler_(pooler), order_(pooler.plan.order) {}

  void run(Runtime& runtime, const RouteCost& cost) {
    const int64_t roi_count = order_.rois().size();
    if (roi_count == 0) return;
    const int threads = threads_for(runtime, planned_cycles<T>(problem_, pooler_.plan, cost));
    next_selected_ = selected_.reserve(roi_count);
    for (const RoiGroup& group : order_.groups()) {
      const int64_t share = ceil_div(kTasksPerThread * threads * group.rois.size(), roi_count);
      add_group(group, threads == 1 ? 1 : share);
    }
    run_tasks_with<ThreadMemory>(
        runtime, threads, tasks_.size(),
        [&](int64_t task, ThreadMemory& memory) { run_task(tasks_[task], memory); });
  }

 private:
  enum class Reading { InPlace, Staged, Planar };

  struct Task {
    Reading reading;
    Rois rois;
    Channels channels;
    int staging;  // the index in stagings_, if staged
  };

  struct ThreadMemory {
    typename Pooler::Buffers buffers;
    Scratch<Vec<T>> ring;
  };

  // Choosing how to read.

  // The vector loops are compiled for these alone.
  template <class S>
  static constexpr bool kReadableInPlace = std::is_same_v<S, T> || (kIsHalf<S> && sizeof(T) == 4);

  bool reads_in_place(const RoiGroup& group) const {
    const FeatureMap& map = problem_.levels[group.level];
    bool readable = false;
    visit_storage<T>(map.data, map.dtype, [&]<class S>(S*) { readable = kReadableInPlace<S>; });
    if (!readable || map.channel_stride != 1) return false;

    // A block takes a few bytes from each pixel. If pixels are wide, those crowd into few cache
    // sets, so a compact copy pays once it is read often enough.
    const double pixels = double(map.height) * map.width;
    double read = 0;
    for (const uint32_t roi : group.rois) read += pooler_.plan.pixels_read(roi);
    const bool staging_pays = map.column_stride * element_bytes(map.dtype) >= kStagedPixelBytes &&
                              read >= kStagedReadsPerPixel * pixels &&
                              pixels * kBlockVectors * kVectorBytes <= kMostRingBytes;
    return kInPlaceRoute.taken_if(!staging_pays);
  }

  bool reads_planar(uint32_t roi, const FeatureMap& map, int64_t channels) const {
    const int64_t ring_rows = minimum(ring_rows_for(order_.footprint(roi)), map.height);
    if (ring_rows * map.width * block_bytes<T>(channels) > kMostRingBytes) return true;
    return kPlanarRoute.taken_if(pooler_.prefers_planar(roi, channels));
  }

  // Dividing the work.

  void add_group(const RoiGroup& group, int64_t wanted_tasks) {
    const FeatureMap& map = problem_.levels[group.level];
    const int64_t whole_vectors = problem_.channels / kLanes<T>;
    const Channels in_place{0, reads_in_place(group) ? whole_vectors * kLanes<T> : 0};
    const Channels rest{in_place.count, problem_.channels - in_place.count};
    if (in_place.count > 0) add_unstaged(Reading::InPlace, group.rois, in_place, wanted_tasks);
    if (rest.count == 0) return;
    const auto select = [&](bool planar) {
      const uint32_t* first = next_selected_;
      for (const uint32_t roi : group.rois) {
        if (reads_planar(roi, map, rest.count) == planar) *next_selected_++ = roi;
      }
      return Rois{first, next_selected_};
    };
    add_staged(select(false), map, rest, wanted_tasks);
    add_unstaged(Reading::Planar, select(true), rest, wanted_tasks);
  }

  // Tasks that split a block's RoIs transpose some rows twice, so channels are split first.
  void add_staged(Rois rois, const FeatureMap& map, Channels channels, int64_t wanted_tasks) {
    const int64_t blocks = ceil_div(channels.count, kBlockChannels<T>);
    const int64_t task_rois = ceil_div(rois.size(), ceil_div(wanted_tasks, blocks));
    for (int64_t first = 0; first < rois.size(); first += task_rois) {
      stagings_.emplace_back(pooler_.plan, rois.part(first, task_rois), map, staging_scratch_);
      add_tasks(Reading::Staged, rois.part(first, task_rois), channels, kBlockChannels<T>);
    }
  }

  // These tasks cost nothing to start, so they are made smaller, and RoIs are split first.
  void add_unstaged(Reading reading, Rois rois, Channels channels, int64_t wanted_tasks) {
    constexpr int kFinerBy = 4;
    if (rois.empty()) return;
    const int64_t tasks = kFinerBy * wanted_tasks;
    const int64_t blocks = ceil_div(channels.count, kBlockChannels<T>);
    const int64_t channel_parts = minimum(blocks, ceil_div(tasks, rois.size()));
    const int64_t task_channels = ceil_div(blocks, channel_parts) * kBlockChannels<T>;
    const int64_t task_rois = ceil_div(rois.size(), ceil_div(tasks, channel_parts));
    for (int64_t first = 0; first < rois.size(); first += task_rois) {
      add_tasks(reading, rois.part(first, task_rois), channels, task_channels);
    }
  }

  void add_tasks(Reading reading, Rois rois, Channels channels, int64_t task_channels) {
    const int latest_staging = int(stagings_.size()) - 1;
    for (int64_t first = 0; first < channels.count; first += task_channels) {
      tasks_.push_back({reading, rois, channels.part(first, task_channels), latest_staging});
    }
  }

  // Running a task.

  void run_task(const Task& task, ThreadMemory& memory) const {
    const Footprint& first = order_.footprint(task.rois[0]);
    const FeatureMap& map = problem_.levels[first.level];
    if (task.reading == Reading::InPlace) {
      run_in_place(task, map, first.image, memory);
    } else if (task.reading == Reading::Staged) {
      run_staged(task, map, first.image, memory);
    } else {
      for (const uint32_t roi : task.rois) pooler_.pool_planar(roi, task.channels, memory.buffers);
    }
    finish_streaming();
  }

  void run_in_place(const Task& task, const FeatureMap& map, int64_t image,
                    ThreadMemory& memory) const {
    visit_floats<T>(pixel_address(map, image, 0, 0, 0), map.dtype, [&]<class S>(const S* pixels) {
      if constexpr (kReadableInPlace<S>) {
        for (const uint32_t roi : task.rois) {
          for (int64_t first = 0; first < task.channels.count; first += kBlockChannels<T>) {
            const Channels block = task.channels.part(first, kBlockChannels<T>);
            const Window<S> window{pixels + block.first, map.row_stride, map.column_stride,
                                   Window<S>::kNoWrap};
            pool(roi, block, window, memory);
          }
        }
      }
    });
  }

  void run_staged(const Task& task, const FeatureMap& map, int64_t image,
                  ThreadMemory& memory) const {
    RowRing<T> ring(stagings_[task.staging], map, image, task.channels, memory.ring);
    for (const uint32_t roi : task.rois) {
      ring.advance_to(order_.footprint(roi).rows.end);
      pool(roi, task.channels, ring.window(), memory);
    }
  }

  template <class S>
  TORCHROI_INLINE void pool(uint32_t roi, Channels block, const Window<S>& window,
                            ThreadMemory& memory) const {
    visit_block_vectors<T>(block, [&](auto vectors) {
      pooler_.template pool<decltype(vectors)::value>(roi, block, window, memory.buffers);
    });
  }

  const RoiProblem& problem_;
  const Pooler& pooler_;
  const RoiOrder& order_;
  std::vector<Task> tasks_;
  std::vector<Staging<T>> stagings_;
  Scratch<int> staging_scratch_;
  Scratch<uint32_t> selected_;  // each group's staged RoIs, and then its planar ones
  uint32_t* next_selected_ = nullptr;
};

}  // namespace
}  // namespace torchroi
