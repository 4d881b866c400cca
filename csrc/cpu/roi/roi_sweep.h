// Note [Three ways to read a map]
// The forward pooling loops keep channels in their lanes.
//  - In place: channels-last maps already have them side by side.
//  - Staged: other maps are transposed, a block of channels at a time, into a ring of rows. RoIs
//    come in order of their top rows, so each pixel in use is transposed once and stays in cache.
//  - Planar: with very few channels, or a RoI too tall for the ring, the lanes run along the rows.
#pragma once

#include "cpu/roi/roi_cover.h"

namespace torchroi {
namespace {

// A block of channels, side by side in each pixel.
template <class S>
struct Window {
  const S* origin;
  int64_t row_stride, pixel_stride;
  int row_mask;

  TORCHROI_INLINE const S* row(int y) const { return origin + (y & row_mask) * row_stride; }
};

// `Pooler` provides what Cover needs of a plan, and:
//   State                                         scratch memory for one thread
//   cycles(roi), pixels_read(roi)                 rough costs, for one vector of channels
//   prefers_planar(roi, channel_count)
//   pool<Vectors>(roi, channels, window, state)
//   pool_planar(roi, channels, state)
template <class T, class Pooler>
class RoiSweep {
 public:
  RoiSweep(const RoiProblem& problem, const Pooler& pooler)
      : problem_(problem), layout_(pooler.layout), pooler_(pooler) {}

  // `prepare(threads)` runs first if threads will write to the same pages.
  template <class Prepare>
  void run(Runtime& runtime, const Prepare& prepare) {
    double cycles = 0;
    for (int64_t roi = 0; roi < problem_.roi_count; ++roi) cycles += pooler_.cycles(roi);
    const int threads = threads_for(runtime, cycles * vectors_for<T>(problem_.channels));
    for (const RoiLayout::Group& group : layout_.groups) plan(group, threads);
    prepare(threads);
    run_tasks_with<State>(runtime, threads, tasks_.size(), [&](int64_t index, State& state) {
      const Task& task = tasks_[index];
      if (task.route == Route::InPlace) run_in_place(task, state);
      if (task.route == Route::Staged) run_staged(task, state);
      for (int64_t i = task.begin; task.route == Route::Planar && i < task.end; ++i) {
        pooler_.pool_planar(rois_[i], task.channels, state.pooler);
      }
      finish_streaming();
    });
  }

 private:
  static constexpr int64_t kRingBytes = 12 << 20;

  enum class Route { InPlace, Staged, Planar };
  struct Task {
    Route route;
    int64_t begin, end;  // in rois_
    Channels channels;
    int stage;
  };
  struct Stage {
    Cover<T> cover;
    int ring_rows;
  };
  struct State {
    typename Pooler::State pooler;
    Scratch<Vec<T>> ring;
  };

  // Wide pixels that many RoIs read are staged all the same, since in place the few bytes that a
  // block takes from each crowd into few cache sets.
  bool reads_in_place(const RoiLayout::Group& group) const {
    const FeatureMap& map = problem_.levels[group.level];
    const bool half = map.dtype == DType::Float16 || map.dtype == DType::BFloat16;
    if (map.channel_stride != 1 || !(map.dtype == kDType<T> || (half && sizeof(T) == 4)))
      return false;
    const double pixels = double(map.height) * map.width;
    double read = 0;
    for (int64_t i = group.begin; i < group.end; ++i) read += pooler_.pixels_read(layout_.roi(i));
    return read < 5 * pixels || pixels * kBlockVectors * kVectorBytes > kRingBytes ||
           map.column_stride * element_bytes(map.dtype) < 2048;
  }

  static int ring_rows_for(int rows) { return 1 << bit_length(maximum(rows, 1) - 1); }

  void plan(const RoiLayout::Group& group, int threads) {
    const FeatureMap& map = problem_.levels[group.level];
    const int64_t direct = reads_in_place(group) ? problem_.channels / kLanes<T> * kLanes<T> : 0;
    const Channels rest{direct, problem_.channels - direct};
    // Several tasks a thread even out the load; this group gets its share of them.
    const int64_t wanted =
        threads == 1 ? 1 : ceil_div(4 * threads * (group.end - group.begin), problem_.roi_count);
    const int64_t row_bytes =
        map.width * int64_t(kVectorBytes) * minimum(kBlockVectors, vectors_for<T>(rest.count));
    const auto is_planar = [&](uint32_t roi) {
      const int rows = minimum(ring_rows_for(layout_.footprints[roi].rows.size()), map.height);
      return rows * row_bytes > kRingBytes || pooler_.prefers_planar(roi, rest.count);
    };
    if (direct > 0) {
      add_tasks(Route::InPlace, group, {0, direct}, 4 * wanted, [](uint32_t) { return true; });
    }
    if (rest.count == 0) return;
    add_tasks(Route::Staged, group, rest, wanted, [&](uint32_t roi) { return !is_planar(roi); });
    add_tasks(Route::Planar, group, rest, 4 * wanted, is_planar);
  }

  template <class Takes>
  void add_tasks(Route route, const RoiLayout::Group& group, Channels channels, int64_t wanted,
                 const Takes& takes) {
    const int64_t first = rois_.size();
    for (int64_t i = group.begin; i < group.end; ++i) {
      if (takes(layout_.roi(i))) rois_.push_back(layout_.roi(i));
    }
    const int64_t last = rois_.size();
    if (first == last) return;
    // Splitting a staged block's RoIs would transpose rows twice, so channels are split first.
    const int64_t blocks = ceil_div(channels.count, kBlockChannels<T>);
    const int64_t parts =
        route == Route::Staged ? blocks : minimum(blocks, ceil_div(wanted, last - first));
    const int64_t part_size = ceil_div(blocks, parts) * kBlockChannels<T>;
    const int64_t rois_per_task = ceil_div(last - first, ceil_div(wanted, parts));
    for (int64_t begin = first; begin < last; begin += rois_per_task) {
      const int64_t end = minimum(begin + rois_per_task, last);
      if (route == Route::Staged)
        stages_.push_back(plan_stage(problem_.levels[group.level], begin, end));
      for (int64_t done = 0; done < channels.count; done += part_size) {
        const Channels part{channels.first + done, minimum(part_size, channels.count - done)};
        tasks_.push_back({route, begin, end, part, int(stages_.size()) - 1});
      }
    }
  }

  Stage plan_stage(const FeatureMap& map, int64_t begin, int64_t end) {
    Stage stage{{}, 1};
    stage.cover.find(pooler_, &rois_[begin], end - begin, {0, map.height}, map.width, steps_);
    for (int64_t i = begin; i < end; ++i) {
      stage.ring_rows =
          maximum(stage.ring_rows, ring_rows_for(layout_.footprints[rois_[i]].rows.size()));
    }
    return stage;
  }

  template <class S>
  TORCHROI_INLINE void pool(uint32_t roi, Channels block, const Window<S>& window,
                            State& state) const {
    visit_block_width<T>(block, [&](auto vectors) {
      pooler_.template pool<decltype(vectors)::value>(roi, block, window, state.pooler);
    });
  }

  void run_in_place(const Task& task, State& state) const {
    const Footprint& place = layout_.footprints[rois_[task.begin]];
    const FeatureMap& map = problem_.levels[place.level];
    void* pixels = pixel_address(map, place.image, task.channels.first, 0, 0);
    visit_storage<T>(pixels, map.dtype, [&](auto* origin) {
      using S = std::decay_t<decltype(*origin)>;
      if constexpr (std::is_same_v<S, T> || (kIsHalf<S> && sizeof(T) == 4)) {
        for (int64_t i = task.begin; i < task.end; ++i) {
          for (int64_t done = 0; done < task.channels.count; done += kBlockChannels<T>) {
            const Channels block{task.channels.first + done,
                                 minimum<int64_t>(kBlockChannels<T>, task.channels.count - done)};
            pool(rois_[i], block, Window<S>{origin + done, map.row_stride, map.column_stride, -1},
                 state);
          }
        }
      }
    });
  }

  void run_staged(const Task& task, State& state) const {
    const Stage& stage = stages_[task.stage];
    const Footprint& place = layout_.footprints[rois_[task.begin]];
    const FeatureMap& map = problem_.levels[place.level];
    const int vectors = vectors_for<T>(task.channels.count);
    // An odd length keeps a column's rows out of each other's cache sets.
    const int64_t row_vectors = int64_t(stage.cover.columns.size() | 1) * vectors;
    Vec<T>* ring = state.ring.reserve(minimum(stage.ring_rows, map.height) * row_vectors);
    Vec<T>* origin = ring - int64_t(stage.cover.columns.begin) * vectors;
    const Window<T> window{reinterpret_cast<const T*>(origin), row_vectors * kLanes<T>,
                           vectors * kLanes<T>, stage.ring_rows - 1};
    auto run = stage.cover.runs.begin();
    for (int64_t i = task.begin; i < task.end; ++i) {
      const int needed = layout_.footprints[rois_[i]].rows.end;
      for (; run != stage.cover.runs.end() && run->row < needed; ++run) {
        const Span columns = run->columns;
        load_columns<T>(
            map_matrix(map, place.image, task.channels, run->row, columns.begin, columns.size()),
            origin + (run->row & window.row_mask) * row_vectors + int64_t(columns.begin) * vectors);
      }
      pool(rois_[i], task.channels, window, state);
    }
  }

  const RoiProblem& problem_;
  const RoiLayout& layout_;
  const Pooler& pooler_;
  std::vector<uint32_t> rois_;
  std::vector<Stage> stages_;
  std::vector<Task> tasks_;
  Scratch<int> steps_;
};

}  // namespace
}  // namespace torchroi
