// Backward pooling by gathering. A block owns a tile of pixels in a slab of channels, finds the
// RoIs that reach it, adds them up in index order and writes each pixel once: no zero fill, no
// float atomics, and the same bits on every run. Each warp has one row of the tile.
#pragma once

#include "cuda/roi/roi_taps.cuh"

namespace torchroi {
namespace {

// A tile is kWarp pixels wide. Its other sizes are what shared memory allows.
template <class T>
constexpr int kGatherRows = 32 / sizeof(T);
template <class T>
constexpr int kSlab = 128 / sizeof(T);

struct GatherTile {
  int level, image, channels, share;
  int64_t first_channel;
  Span rows, columns;
};

// A square of one RoI's bins. Half of a warp takes its rows, and half its columns.
struct BinWindow {
  static constexpr int kSide = kWarp / 2;
  int roi, first_row, first_column;
};

// A pooled tensor from a window's first bin and a slab's first channel on. This is kept in shared
// memory, or the compiler would hold each lane's offsets for each storage type in registers.
struct WindowSlab {
  void* data;
  DType dtype;
  int64_t channel_stride, row_stride, column_stride;

  static TORCHROI_DEVICE WindowSlab of(const RoiProblem& problem, const Pooled& pooled,
                                       const GatherTile& tile, const BinWindow& window) {
    const int64_t row_stride = problem.bin_columns * pooled.bin_stride;
    const int64_t offset = window.roi * pooled.roi_stride +
                           tile.first_channel * pooled.channel_stride +
                           window.first_row * row_stride + window.first_column * pooled.bin_stride;
    return {advance(pooled.data, pooled.dtype, offset), pooled.dtype, pooled.channel_stride,
            row_stride, pooled.bin_stride};
  }
};

// A warp reads gradients this many bins of a row at a time, each lane a few channels of one.
constexpr int kStagedBins = 8;
template <class T>
constexpr int kStagedChannels = kSlab<T> * kStagedBins / kWarp;

// One row of a tile, by pixel and channel. The padding lets lanes run along either.
template <class T>
using RowSums = T[kWarp][kSlab<T> + 1];

// Channels from `count` on read as zero.
template <int Count, class S>
TORCHROI_DEVICE void load_channels(const S* source, int64_t stride, int count, S (&values)[Count]) {
  if (count >= Count) {
#pragma unroll
    for (int c = 0; c < Count; ++c, source += stride) values[c] = *source;
  } else {
#pragma unroll
    for (int c = 0; c < Count; ++c, source += stride) values[c] = c < count ? *source : S{};
  }
}

struct alignas(16) Reach {
  Span rows, columns;
};

template <class T, class Problem, class Axis>
struct FindFootprints {
  static constexpr int kThreads = 2 * kWarp;
  using Shared = NoSharedMemory;
  Problem problem;
  int* maps;  // image * kMaxLevels + level
  Reach* reaches;
  Axis* axes;  // [roi_count, 2], y first
  // The images of each warp's RoIs. RoIs usually come image by image, so most scans can be skipped.
  Span* images;

  TORCHROI_DEVICE void operator()(int64_t block, Shared&) const {
    const int64_t roi = block * kThreads + thread_index();
    const auto placed = place_roi<T>(problem, minimum(roi, problem.roi_count - 1));
    const Footprint footprint = placed.footprint();
    assert_names_image(footprint.image);
    const int image = int(footprint.image);
    const Span span{-warp_max(-image), warp_max(image) + 1};
    if (roi >= problem.roi_count) return;
    maps[roi] = image * kMaxLevels + footprint.level;
    reaches[roi] = {footprint.rows, footprint.columns};
    axes[2 * roi] = placed.y, axes[2 * roi + 1] = placed.x;
    if (lane_index() == 0) images[roi / kWarp] = span;
  }
};

template <class T>
struct AddShares {
  static constexpr int kThreads = 256;
  using Shared = NoSharedMemory;
  const T* shares;
  int share_count;
  int64_t size;
  void* gradient;
  DType dtype;

  TORCHROI_DEVICE void operator()(int64_t block, Shared&) const {
    const int64_t index = block * kThreads + thread_index();
    if (index >= size) return;
    T sum = 0;
#pragma unroll 8
    for (int share = 0; share < share_count; ++share) sum += shares[share * size + index];
    visit_storage<T>(gradient, dtype, [&](auto* data) { store(data + index, sum); });
  }
};

// An `Adder` is one thread's part of a tile's sums. It has Problem, Axis, kResidentBlocks, a Shared
// with RowSums `sums[kGatherRows<T>]`, and:
//   Adder(shared)
//   weigh(problem, tile, window, axis, shared)    one warp prepares a window for all
//   add(tile, warp, shared)                       each warp adds the window that `warp` prepared
//   finish(shared)                                leaves the result in `sums`
template <class T, class Adder>
struct GatherTiles {
  using Problem = typename Adder::Problem;
  using Find = FindFootprints<T, Problem, typename Adder::Axis>;
  static constexpr int kWarps = kGatherRows<T>, kThreads = kWarps * kWarp;
  static constexpr int kResidentBlocks = Adder::kResidentBlocks;
  static constexpr int kScansInWarp = kWarp / kWarps, kScanned = kScansInWarp * kThreads;
  struct Shared {
    // The tile and the batch are here to leave registers for the sums.
    GatherTile tile;
    int64_t batch;
    int counts[kWarps], found_count;
    bool prepared[kWarps], more;
    uint16_t found[kScanned];
    typename Adder::Shared adder;
  };
  Find find;
  int64_t slabs;
  int windows_across, windows;
  // Tiles too few to fill the device are each shared among blocks, whose sums are added in order.
  int share_count;
  T* shares[kMaxLevels];

  static TORCHROI_INLINE int64_t tiles_on(const FeatureMap& map) {
    return ceil_div(map.height, kGatherRows<T>) * ceil_div(map.width, kWarp);
  }
  static TORCHROI_INLINE int64_t size_of(const Problem& problem, const FeatureMap& map) {
    return problem.images * problem.channels * map.height * map.width;
  }

  static void run(const Problem& problem, Runtime& runtime) {
    constexpr int64_t kMostShares = 256;
    const int64_t count = problem.roi_count;
    GatherTiles kernel{};
    kernel.find = {problem, runtime.allocate<int>(count), runtime.allocate<Reach>(count),
                   runtime.allocate<typename Adder::Axis>(2 * count),
                   runtime.allocate<Span>(ceil_div(count, kWarp))};
    launch(runtime, kernel.find, ceil_div(count, Find::kThreads));
    kernel.slabs = ceil_div(problem.channels, kSlab<T>);
    kernel.windows_across = int(ceil_div(problem.bin_columns, BinWindow::kSide));
    kernel.windows = kernel.windows_across * int(ceil_div(problem.bin_rows, BinWindow::kSide));
    int64_t blocks = 0;
    for (int level = 0; level < problem.level_count; ++level)
      blocks += tiles_on(problem.levels[level]) * problem.images * kernel.slabs;
    const int64_t batches = count * kernel.windows / (problem.images * kWarps);
    const int shares =
        int(clamp<int64_t>(minimum(kEnoughBlocks / blocks, batches), 1, kMostShares));
    kernel.share_count = shares;
    for (int level = 0; shares > 1 && level < problem.level_count; ++level)
      kernel.shares[level] = runtime.allocate<T>(shares * size_of(problem, problem.levels[level]));
    launch(runtime, kernel, blocks * shares);
    for (int level = 0; shares > 1 && level < problem.level_count; ++level) {
      const FeatureMap& map = problem.levels[level];
      const AddShares<T> add{kernel.shares[level], shares, size_of(problem, map), map.data,
                             map.dtype};
      launch(runtime, add, ceil_div(add.size, add.kThreads));
    }
  }

  // The last levels go first: they are usually the coarse ones, whose tiles have the most RoIs.
  TORCHROI_DEVICE GatherTile locate(int64_t block) const {
    const Problem& problem = find.problem;
    const auto take = [&](int64_t count) {
      const int64_t index = block % count;
      block /= count;
      return index;
    };
    GatherTile tile;
    tile.first_channel = take(slabs) * kSlab<T>;
    tile.channels = int(minimum<int64_t>(kSlab<T>, problem.channels - tile.first_channel));
    tile.share = int(take(share_count)), tile.image = int(take(problem.images));
    for (tile.level = problem.level_count - 1; block >= tiles_on(problem.levels[tile.level]);
         --tile.level) {
      block -= tiles_on(problem.levels[tile.level]);
    }
    const FeatureMap& map = problem.levels[tile.level];
    const int left = int(take(ceil_div(map.width, kWarp))) * kWarp,
              top = int(block) * kGatherRows<T>;
    tile.rows = {top, minimum(top + kGatherRows<T>, map.height)};
    tile.columns = {left, minimum(left + kWarp, map.width)};
    return tile;
  }

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    const Problem& problem = find.problem;
    const GatherTile& tile = shared.tile;
    if (thread_index() == 0) shared.tile = locate(block);
    Adder adder(shared.adder);
    __syncthreads();
    for (int first = 0; first < problem.roi_count; first += kScanned) {
      if (!find_rois(first, shared)) continue;
      // Each warp prepares one window, and then every warp adds them all to its row.
      for (;;) {
        prepare(first, shared);
        __syncthreads();
        if (thread_index() == 0) ++shared.batch;
#pragma unroll 1
        for (int warp = 0; warp < kWarps && shared.prepared[warp]; ++warp)
          adder.add(tile, warp, shared.adder);
        const bool more = shared.more;
        __syncthreads();
        if (!more) break;
      }
    }
    adder.finish(shared.adder);
    __syncwarp();
    const FeatureMap& map = problem.levels[tile.level];
    if (tile.rows.begin + warp_index() >= tile.rows.end) return;
    const RowSums<T>& sums = shared.adder.sums[warp_index()];
    if (share_count > 1)
      return write_row(tile, map, sums, shares[tile.level] + tile.share * size_of(problem, map));
    visit_storage<T>(map.data, map.dtype, [&](auto* data) { write_row(tile, map, sums, data); });
  }

  // Lists, in order, those of the next kScanned RoIs that reach the tile. Says if there are any.
  TORCHROI_DEVICE bool find_rois(int first, Shared& shared) const {
    const GatherTile& tile = shared.tile;
    const int left = int(minimum<int64_t>(kScanned, find.problem.roi_count - first));
    // Every warp reaches the same answer here.
    const unsigned scans = __ballot_sync(
        kAllLanes, lane_index() * kWarp < left &&
                       find.images[first / kWarp + lane_index()].contains(tile.image));
    if (scans == 0) return false;
    unsigned ballots[kScansInWarp];
    bool reaches[kScansInWarp];
    int own = 0;
#pragma unroll
    for (int i = 0; i < kScansInWarp; ++i) {
      const int scan = warp_index() * kScansInWarp + i, roi = scan * kWarp + lane_index();
      const bool wanted = (scans >> scan & 1) && roi < left;
      const int map = wanted ? find.maps[first + roi] : -1;
      const Reach reach = wanted ? find.reaches[first + roi] : Reach{};
      reaches[i] = (map == tile.image * kMaxLevels + tile.level) & reach.rows.overlaps(tile.rows) &
                   reach.columns.overlaps(tile.columns);
    }
#pragma unroll
    for (int i = 0; i < kScansInWarp; ++i)
      own += __popc(ballots[i] = __ballot_sync(kAllLanes, reaches[i]));
    if (lane_index() == 0) shared.counts[warp_index()] = own;
    __syncthreads();
    int found = 0, place = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == warp_index()) place = found;
      found += shared.counts[warp];
    }
#pragma unroll
    for (int i = 0; i < kScansInWarp; ++i) {
      if (reaches[i]) {
        shared.found[place + votes_before_lane(ballots[i])] =
            uint16_t((warp_index() * kScansInWarp + i) * kWarp + lane_index());
      }
      place += __popc(ballots[i]);
    }
    if (thread_index() == 0) shared.found_count = found, shared.batch = 0;
    __syncthreads();
    return found > 0;
  }

  // Jobs are the windows of the RoIs found, dealt out among the shares and then among the warps.
  TORCHROI_DEVICE void prepare(int first, Shared& shared) const {
    const int64_t jobs = int64_t(shared.found_count) * windows;
    int64_t job = (shared.batch * kWarps + warp_index()) * share_count + shared.tile.share;
    if (lane_index() == 0) shared.prepared[warp_index()] = job < jobs;
    if (thread_index() == 0) shared.more = job + kWarps * share_count < jobs;
    if (job >= jobs) return;
    BinWindow window{};
    if (windows > 1) {
      const int index = int(job % windows);
      window.first_row = index / windows_across * BinWindow::kSide;
      window.first_column = index % windows_across * BinWindow::kSide;
      job /= windows;
    }
    window.roi = first + shared.found[job];
    const bool is_x = lane_index() >= BinWindow::kSide;
    Adder::weigh(find.problem, shared.tile, window, find.axes[2 * int64_t(window.roi) + is_x],
                 shared.adder);
  }

  // Lanes run along whatever is contiguous.
  template <class S>
  static TORCHROI_DEVICE void write_row(const GatherTile& tile, const FeatureMap& map,
                                        const RowSums<T>& sums, S* data) {
    constexpr int kFewestChannels = 8;
    data += tile.image * map.image_stride + tile.first_channel * map.channel_stride +
            (tile.rows.begin + warp_index()) * map.row_stride +
            tile.columns.begin * map.column_stride;
    const bool by_channel = map.channel_stride == 1 && tile.channels >= kFewestChannels;
    if (lane_index() >= (by_channel ? tile.channels : tile.columns.size())) return;
    const int count = by_channel ? tile.columns.size() : tile.channels;
    const int64_t stride = by_channel ? map.column_stride : map.channel_stride;
    data += lane_index() * (by_channel ? 1 : map.column_stride);
    if (by_channel) {
#pragma unroll 8
      for (int i = 0; i < count; ++i, data += stride) store(data, sums[i][lane_index()]);
    } else {
#pragma unroll 8
      for (int i = 0; i < count; ++i, data += stride) store(data, sums[lane_index()][i]);
    }
  }
};

}  // namespace
}  // namespace torchroi
