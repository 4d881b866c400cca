// Backward pooling by gathering. A block owns a tile of pixels in a slab of channels, finds the
// RoIs that reach it, adds them up in index order and writes each pixel once: no zero fill, no
// float atomics, and the same bits on every run.
#pragma once

#include "roi_tiles.cuh"

namespace torchroi {
namespace {

constexpr int kGatherThreads = 256;

template <class T, class Problem>
struct FindFootprints {
  static constexpr int kThreads = kGatherThreads;
  using Shared = NoSharedMemory;
  Problem problem;
  Footprint* footprints;
  // The images of each warp's RoIs. RoIs usually come image by image, so most scans can be skipped.
  Span* images;

  TORCHROI_DEVICE void operator()(int64_t block, Shared&) const {
    const int64_t roi = block * kThreads + thread_index();
    const Footprint footprint =
        place_roi<T>(problem, minimum(roi, problem.roi_count - 1)).footprint();
    assert_names_image(footprint.image);
    if (roi < problem.roi_count) footprints[roi] = footprint;
    const Span span{-warp_max(-int(footprint.image)), warp_max(int(footprint.image)) + 1};
    if (lane_index() == 0) images[roi / kWarp] = span;
  }
};

// `Rule` provides Problem, and:
//   for_each_weight(axis, bin, pixels, emit)          a bin's weights on some pixels of one axis
//   filter(problem, plane, bin, count, y, x, grads)   zeroes what is not this pixel's gradient
template <class T, class Rule>
struct GatherTiles {
  static constexpr int kThreads = kGatherThreads, kWarps = kThreads / kWarp;
  static constexpr int kRows = kWarps, kColumns = kWarp, kPacks = 4, kSlab = kPacks * kPack;
  static constexpr int kBins = kWarp / 2;
  static constexpr int kResidentBlocks = 1;
  // One RoI's weights on the tile, for 16 by 16 of its bins. Only those marked in `bins` are set.
  struct Weights {
    T rows[kBins][kRows], columns[kBins][kColumns + 1];
    unsigned bins[kColumns];  // the low half for the tile's row i, the high half for its column i
  };
  struct Shared {
    Weights weights[kWarps];
    int found[kThreads];
    unsigned ballots[kWarps];
  };
  typename Rule::Problem problem;
  const Footprint* footprints;
  const Span* images;
  int64_t slabs;

  static TORCHROI_INLINE int64_t tiles_on(const FeatureMap& map) {
    return ceil_div(map.height, kRows) * ceil_div(map.width, kColumns);
  }

  static void run(const typename Rule::Problem& problem, Runtime& runtime) {
    const int64_t scans = ceil_div(problem.roi_count, kThreads),
                  slabs = ceil_div(problem.channels, kSlab);
    const FindFootprints<T, typename Rule::Problem> find{
        problem, runtime.allocate<Footprint>(problem.roi_count),
        runtime.allocate<Span>(scans * kWarps)};
    launch(find, scans);
    int64_t tiles = 0;
    for (int level = 0; level < problem.level_count; ++level)
      tiles += tiles_on(problem.levels[level]);
    launch(GatherTiles{problem, find.footprints, find.images, slabs},
           tiles * problem.images * slabs);
  }

  struct Tile {
    int level, image, channels;
    int64_t first_channel;
    Span rows, columns;
  };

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
    const Tile tile = locate(block);
    T sums[kPacks][kPack] = {};
    for (int64_t first = 0; first < problem.roi_count; first += kThreads) {
      // Every warp reaches the same answer here.
      if (!__any_sync(kAllLanes,
                      images[first / kWarp + lane_index() % kWarps].contains(tile.image)))
        continue;
      const int found = find_rois(tile, first, shared);
      for (int batch = 0; batch < found; batch += kWarps) {
        add_batch(tile, shared.found + batch, minimum(int(kWarps), found - batch), shared, sums);
      }
    }
    const int y = tile.rows.begin + warp_index(), x = tile.columns.begin + lane_index();
    if (y >= tile.rows.end || x >= tile.columns.end) return;
    const FeatureMap& map = problem.levels[tile.level];
    const bool whole = has_whole_packs(map, problem.channels);
    visit_storage<T>(map.data, map.dtype, [&](auto* data) {
      data += tile.image * map.image_stride + tile.first_channel * map.channel_stride +
              y * map.row_stride + x * map.column_stride;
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
  TORCHROI_DEVICE int find_rois(const Tile& tile, int64_t first, Shared& shared) const {
    const int64_t roi = first + thread_index();
    bool reaches = false;
    if (roi < problem.roi_count) {
      const Footprint footprint = footprints[roi];
      reaches = footprint.image == tile.image && footprint.level == tile.level &&
                footprint.rows.overlaps(tile.rows) && footprint.columns.overlaps(tile.columns);
    }
    const unsigned ballot = __ballot_sync(kAllLanes, reaches);
    if (lane_index() == 0) shared.ballots[warp_index()] = ballot;
    __syncthreads();
    if (reaches)
      shared.found[count_bits(shared.ballots, warp_index()) + __popc(ballot & lanes_below())] =
          int(roi);
    const int found = count_bits(shared.ballots, kWarps);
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
        for (int i = 0; i < count; ++i) {
          const Weights& weights = shared.weights[i];
          for (unsigned rows = weights.bins[warp_index()] & 0xffff; rows; rows &= rows - 1) {
            for (unsigned columns = weights.bins[lane_index()] >> kBins; columns;
                 columns &= columns - 1) {
              const int row = __ffs(rows) - 1, column = __ffs(columns) - 1;
              const int64_t bin =
                  int64_t(first_row + row) * problem.bin_columns + first_column + column;
              add_bin(tile, rois[i], bin,
                      weights.rows[row][warp_index()] * weights.columns[column][lane_index()],
                      sums);
            }
          }
        }
        __syncthreads();
      }
    }
  }

  // Half of the lanes take a bin row each, and half a bin column.
  TORCHROI_DEVICE void weigh(const Tile& tile, int roi, int first_row, int first_column,
                             Weights& weights) const {
    weights.bins[lane_index()] = 0;
    __syncwarp();
    const auto placed = place_roi<T>(problem, roi);
    const bool is_row = lane_index() < kBins;
    const auto axis = is_row ? placed.y : placed.x;
    const Span pixels = is_row ? tile.rows : tile.columns;
    const int slot = lane_index() % kBins, bin = (is_row ? first_row : first_column) + slot;
    if (bin >= axis.bins) return;
    T* target = is_row ? weights.rows[slot] : weights.columns[slot];
    Rule::for_each_weight(axis, bin, pixels, [&](int pixel, T weight) {
      target[pixel - pixels.begin] = weight;
      atomicOr(&weights.bins[pixel - pixels.begin], 1u << lane_index());
    });
  }

  TORCHROI_DEVICE void add_bin(const Tile& tile, int roi, int64_t bin, T weight,
                               T (&sums)[kPacks][kPack]) const {
    const Pooled& pooled = problem.pooled;
    visit_storage<T>(pooled.data, pooled.dtype, [&](auto* data) {
      data += roi * pooled.roi_stride + tile.first_channel * pooled.channel_stride +
              bin * pooled.bin_stride;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const int left = tile.channels - pack * kPack;
        if (left <= 0) break;
        T grads[kPack];
        load_pack(data + pack * kPack * pooled.channel_stride, {pooled.channel_stride, left, false},
                  grads);
        Rule::filter(problem, roi * problem.channels + tile.first_channel + pack * kPack, bin, left,
                     tile.rows.begin + warp_index(), tile.columns.begin + lane_index(), grads);
#pragma unroll
        for (int c = 0; c < kPack; ++c) sums[pack][c] = std::fma(weight, grads[c], sums[pack][c]);
      }
    });
  }
};

}  // namespace
}  // namespace torchroi
