// Backward pooling by gathering. A block owns a tile of pixels in a slab of channels, finds the
// RoIs that reach it, adds them up in index order and writes each pixel once: no zero fill, no
// float atomics, and the same bits on every run.
#pragma once

#include "roi_tiles.cuh"

namespace torchroi {
namespace {

constexpr int kGatherThreads = 256;

template <class T, class Rule>
struct FindFootprints {
  static constexpr int kThreads = kGatherThreads;
  using Shared = NoSharedMemory;
  typename Rule::Problem problem;
  Footprint* footprints;
  typename Rule::Axis* axes;  // [roi_count, 2], y first
  // The images of each warp's RoIs. RoIs usually come image by image, so most scans can be skipped.
  Span* images;

  TORCHROI_DEVICE void operator()(int64_t block, Shared&) const {
    const int64_t roi = block * kThreads + thread_index();
    const auto placed = place_roi<T>(problem, minimum(roi, problem.roi_count - 1));
    const Footprint footprint = placed.footprint();
    assert_names_image(footprint.image);
    if (roi < problem.roi_count)
      footprints[roi] = footprint, axes[2 * roi] = placed.y, axes[2 * roi + 1] = placed.x;
    const Span span{-warp_max(-int(footprint.image)), warp_max(int(footprint.image)) + 1};
    if (lane_index() == 0) images[roi / kWarp] = span;
  }
};

// `Rule` provides Problem, Axis, kIndexed (whether `problem.argmax` picks each bin's pixel), and:
//   for_each_weight(axis, bin, pixels, emit)          a bin's weights on some pixels of one axis
template <class T, class Rule>
struct GatherTiles {
  static constexpr int kThreads = kGatherThreads, kWarps = kThreads / kWarp;
  static constexpr int kRows = kWarps, kColumns = kWarp, kPacks = 4, kSlab = kPacks * kPack;
  static constexpr int kBins = kWarp / 2, kStagedBins = kWarp / kPacks;
  static constexpr int kBatch = sizeof(T) == 4 ? kWarps : kWarps / 2;  // as shared memory allows
  static constexpr int kResidentBlocks = sizeof(T) == 4 ? kMostResidentBlocks : 1;
  // One RoI's weights on the tile, for 16 by 16 of its bins. Only those marked in `bins` are set.
  struct Weights {
    T rows[kBins][kRows], columns[kBins][kColumns + 1];
    unsigned bins[kColumns];  // the low half for the tile's row i, the high half for its column i
  };
  struct Tile {
    int level, image, channels;
    int64_t first_channel;
    Span rows, columns;

    // This thread's pixel.
    TORCHROI_DEVICE int y() const { return rows.begin + warp_index(); }
    TORCHROI_DEVICE int x() const { return columns.begin + lane_index(); }
  };
  struct Shared {
    Tile tile;  // here to leave registers for the sums
    Weights weights[kBatch];
    // For each warp, the slab in a few neighbouring bins.
    Pack<T> grads[kWarps][kPacks][kStagedBins];
    Pack<int32_t> argmax[Rule::kIndexed ? kWarps : 1][kPacks][kStagedBins];
    int found[kThreads];
    unsigned ballots[kWarps];
  };
  typename Rule::Problem problem;
  const Footprint* footprints;
  const typename Rule::Axis* axes;
  const Span* images;
  int64_t slabs;

  static TORCHROI_INLINE int64_t tiles_on(const FeatureMap& map) {
    return ceil_div(map.height, kRows) * ceil_div(map.width, kColumns);
  }

  static void run(const typename Rule::Problem& problem, Runtime& runtime) {
    const int64_t scans = ceil_div(problem.roi_count, kThreads),
                  slabs = ceil_div(problem.channels, kSlab);
    const FindFootprints<T, Rule> find{problem, runtime.allocate<Footprint>(problem.roi_count),
                                       runtime.allocate<typename Rule::Axis>(2 * problem.roi_count),
                                       runtime.allocate<Span>(scans * kWarps)};
    launch(find, scans);
    int64_t tiles = 0;
    for (int level = 0; level < problem.level_count; ++level)
      tiles += tiles_on(problem.levels[level]);
    launch(GatherTiles{problem, find.footprints, find.axes, find.images, slabs},
           tiles * problem.images * slabs);
  }

  // The last levels go first: they are usually the coarse ones, whose tiles have the most RoIs.
  TORCHROI_DEVICE Tile locate(int64_t block) const {
    Tile tile;
    tile.first_channel = block % slabs * kSlab;
    tile.channels = int(minimum<int64_t>(kSlab, problem.channels - tile.first_channel));
    tile.image = int(block / slabs % problem.images);
    int64_t index = block / slabs / problem.images;
    for (tile.level = problem.level_count - 1; index >= tiles_on(problem.levels[tile.level]);
         --tile.level) {
      index -= tiles_on(problem.levels[tile.level]);
    }
    const FeatureMap& map = problem.levels[tile.level];
    const int64_t across = ceil_div(map.width, kColumns);
    const int top = int(index / across) * kRows, left = int(index % across) * kColumns;
    tile.rows = {top, minimum(top + kRows, map.height)};
    tile.columns = {left, minimum(left + kColumns, map.width)};
    return tile;
  }

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    if (thread_index() == 0) shared.tile = locate(block);
    __syncthreads();
    const Tile& tile = shared.tile;
    T sums[kPacks][kPack] = {};
    for (int first = 0; first < problem.roi_count; first += kThreads) {
      // Every warp reaches the same answer here.
      if (!__any_sync(kAllLanes,
                      images[first / kWarp + lane_index() % kWarps].contains(tile.image)))
        continue;
      const int found = find_rois(tile, first, shared);
      for (int batch = 0; batch < found; batch += kBatch) {
        add_batch(tile, shared.found + batch, minimum(int(kBatch), found - batch), shared, sums);
      }
    }
    if (tile.y() >= tile.rows.end || tile.x() >= tile.columns.end) return;
    const FeatureMap& map = problem.levels[tile.level];
    const bool whole = has_whole_packs(map, problem.channels);
    visit_storage<T>(map.data, map.dtype, [&](auto* data) {
      data += tile.image * map.image_stride + tile.first_channel * map.channel_stride +
              tile.y() * map.row_stride + tile.x() * map.column_stride;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const int left = tile.channels - pack * kPack;
        if (left > 0)
          store_pack(data + pack * kPack * map.channel_stride, {map.channel_stride, left, whole},
                     sums[pack]);
      }
    });
  }

  // Lists, in order, those of the next kThreads RoIs that reach the tile.
  TORCHROI_DEVICE int find_rois(const Tile& tile, int first, Shared& shared) const {
    const int roi = first + thread_index();
    bool reaches = false;
    if (roi < problem.roi_count) {
      const Footprint footprint = footprints[roi];
      reaches = footprint.image == tile.image && footprint.level == tile.level &&
                footprint.rows.overlaps(tile.rows) && footprint.columns.overlaps(tile.columns);
    }
    const unsigned ballot = __ballot_sync(kAllLanes, reaches);
    if (lane_index() == 0) shared.ballots[warp_index()] = ballot;
    __syncthreads();
    int found = 0, place = __popc(ballot & lanes_below());
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == warp_index()) place += found;
      found += __popc(shared.ballots[warp]);
    }
    if (reaches) shared.found[place] = roi;
    __syncthreads();
    return found;
  }

  // Each warp weighs one RoI, and then every thread adds them all to its pixel.
  TORCHROI_DEVICE void add_batch(const Tile& tile, const int* rois, int count, Shared& shared,
                                 T (&sums)[kPacks][kPack]) const {
    for (int first_row = 0; first_row < problem.bin_rows; first_row += kBins) {
      for (int first_column = 0; first_column < problem.bin_columns; first_column += kBins) {
        if (warp_index() < count)
          weigh(tile, rois[warp_index()], first_row, first_column, shared.weights[warp_index()]);
        __syncthreads();
        for (int i = 0; i < count; ++i)
          add_roi(tile, rois[i], first_row, first_column, shared.weights[i], shared, sums);
        __syncthreads();
      }
    }
  }

  // Half of the lanes take a bin row each, and half a bin column.
  TORCHROI_DEVICE void weigh(const Tile& tile, int roi, int first_row, int first_column,
                             Weights& weights) const {
    weights.bins[lane_index()] = 0;
    __syncwarp();
    const bool is_row = lane_index() < kBins;
    const auto axis = axes[2 * roi + !is_row];
    const Span pixels = is_row ? tile.rows : tile.columns;
    const int slot = lane_index() % kBins, bin = (is_row ? first_row : first_column) + slot;
    if (bin >= axis.bins) return;
    T* target = is_row ? weights.rows[slot] : weights.columns[slot];
    Rule::for_each_weight(axis, bin, pixels, [&](int pixel, T weight) {
      target[pixel - pixels.begin] = weight;
      atomicOr(&weights.bins[pixel - pixels.begin], 1u << lane_index());
    });
  }

  // A warp's pixels are in one row, so they share bin rows. It fetches a bin's gradients once, and
  // not once for each pixel under the bin.
  TORCHROI_DEVICE void add_roi(const Tile& tile, int roi, int first_row, int first_column,
                               const Weights& weights, Shared& shared,
                               T (&sums)[kPacks][kPack]) const {
    for (unsigned rows = weights.bins[warp_index()] & 0xffff; rows; rows &= rows - 1) {
      const int row = __ffs(rows) - 1;
#pragma unroll 1
      for (int first = 0; first < kBins; first += kStagedBins) {
        unsigned slots = (weights.bins[lane_index()] >> (kBins + first)) % (1u << kStagedBins);
        if (!__any_sync(kAllLanes, slots != 0)) continue;
        stage(tile, roi, first_row + row, first_column + first, shared);
        __syncwarp();
        for (; slots; slots &= slots - 1) {
          const int slot = __ffs(slots) - 1;
          const T weight =
              weights.rows[row][warp_index()] * weights.columns[first + slot][lane_index()];
          add_bin(tile, slot, weight, shared, sums);
        }
        __syncwarp();
      }
    }
  }

  // Each lane copies one pack of one bin.
  TORCHROI_DEVICE void stage(const Tile& tile, int roi, int row, int first_column,
                             Shared& shared) const {
    const int pack = lane_index() / kStagedBins, slot = lane_index() % kStagedBins;
    if (first_column + slot >= problem.bin_columns) return;
    const int64_t bin = int64_t(row) * problem.bin_columns + first_column + slot;
    const int64_t channel = tile.first_channel + pack * kPack;
    const int left = tile.channels - pack * kPack;
    const Pooled& pooled = problem.pooled;
    Pack<T> grads{};
    visit_storage<T>(pooled.data, pooled.dtype, [&](auto* data) {
      data += roi * pooled.roi_stride + channel * pooled.channel_stride + bin * pooled.bin_stride;
      load_pack(data, {pooled.channel_stride, left, false}, grads.channels);
    });
    if constexpr (Rule::kIndexed) {
      const int64_t bins = int64_t(problem.bin_rows) * problem.bin_columns;
      Pack<int32_t> argmax;
      load_pack(problem.argmax + (roi * problem.channels + channel) * bins + bin,
                {bins, left, false}, argmax.channels);
      shared.argmax[warp_index()][pack][slot] = argmax;
    }
    shared.grads[warp_index()][pack][slot] = grads;
  }

  TORCHROI_DEVICE void add_bin([[maybe_unused]] const Tile& tile, int slot, T weight,
                               const Shared& shared, T (&sums)[kPacks][kPack]) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      Pack<T> grads = shared.grads[warp_index()][pack][slot];
      if constexpr (Rule::kIndexed) {
        const Pack<int32_t> argmax = shared.argmax[warp_index()][pack][slot];
        const int pixel = tile.y() * problem.levels[0].width + tile.x();
#pragma unroll
        for (int c = 0; c < kPack; ++c)
          grads.channels[c] = when(argmax.channels[c] == pixel, grads.channels[c]);
      }
      add_scaled(sums[pack], weight, grads.channels);
    }
  }
};

}  // namespace
}  // namespace torchroi
