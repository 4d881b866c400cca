// Forward pooling, for all levels in one launch. A block takes one RoI, a slab of channels and a
// tile of bins. It tabulates each bin row's and bin column's geometry once, pools a pack of
// channels in each thread, and writes through shared memory, so that any layout reads and writes
// coalesced.
#pragma once

// A bad image index must stop the kernel in release builds too.
#undef NDEBUG
#include <cassert>

#include "../geometry/binning.h"
#include "../geometry/sampling.h"
#include "storage.cuh"

namespace torchroi {
namespace {

TORCHROI_DEVICE void assert_names_image(int64_t image) {
  assert(image >= 0 &&
         "mask_indices, or the image index of boxes, must be a whole number within the batch");
}

// One pack of channels of one image.
template <class S>
struct PackSource {
  const S* origin;
  int64_t row_stride, column_stride;
  PackAccess access;

  template <class T>
  TORCHROI_DEVICE void load(int y, int x, T (&values)[kPack]) const {
    load_pack(origin + y * row_stride + x * column_stride, access, values);
  }
};

// Only Hopper's code fits three blocks in a multiprocessor's registers without spilling.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
constexpr int kMostResidentBlocks = 3;
#else
constexpr int kMostResidentBlocks = 2;
#endif

// `Rule` provides Problem, Axis, Entry, kIndexed and kResidentBlocks (for float), and:
//   tabulate(axis, bin, entry)                                  one bin's geometry on one axis
//   pool(placed, row, column, source, values, indices)          a pack of one bin
//   dots(problem)                                               null unless dot products are wanted
template <class T, class Rule>
struct PoolTiles {
  static constexpr int kThreads = 256, kBins = 64, kSlab = 256 / sizeof(T);
  static constexpr int kResidentBlocks = sizeof(T) == 4 ? Rule::kResidentBlocks : 1;
  struct Shared {
    PlacedRoi<T, typename Rule::Axis> placed;
    typename Rule::Entry rows[kBins], columns[kBins];
    T values[kSlab][kBins + 1];
    int32_t indices[Rule::kIndexed ? kSlab : 1][kBins + 1];
  };
  typename Rule::Problem problem;
  int64_t bins, first_tile, blocks_per_roi;
  int tile_size;

  static void run(const typename Rule::Problem& problem) {
    const int64_t bins = int64_t(problem.bin_rows) * problem.bin_columns;
    const int tile_size = int(ceil_div(bins, ceil_div(bins, kBins)));
    // Dot products add up a RoI's tiles in order, a launch for each.
    const int64_t tiles = ceil_div(bins, tile_size), at_once = Rule::dots(problem) ? 1 : tiles;
    for (int64_t first = 0; first < tiles; first += at_once) {
      launch(PoolTiles{problem, bins, first, at_once, tile_size},
             ceil_div(problem.channels, kSlab) * problem.roi_count * at_once);
    }
  }

  struct Tile {
    int64_t roi, first_channel, first_bin;
    int channels, bins, first_column;
  };

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    // Slabs change slowest, so that blocks running together read the same planes from the cache.
    Tile tile;
    tile.roi = block / blocks_per_roi % problem.roi_count;
    tile.first_channel = block / blocks_per_roi / problem.roi_count * kSlab;
    tile.channels = int(minimum<int64_t>(kSlab, problem.channels - tile.first_channel));
    tile.first_bin = (first_tile + block % blocks_per_roi) * tile_size;
    tile.bins = int(minimum<int64_t>(tile_size, bins - tile.first_bin));
    tile.first_column = int(uint32_t(tile.first_bin) % uint32_t(problem.bin_columns));
    tabulate(tile, shared);
    __syncthreads();
    const FeatureMap& map = problem.levels[shared.placed.roi.level];
    visit_storage<T>(map.data, map.dtype, [&](auto* data) { pool(tile, map, data, shared); });
    __syncthreads();
    const Pooled& pooled = problem.pooled;
    visit_storage<T>(pooled.data, pooled.dtype, [&](auto* data) {
      data += tile.roi * pooled.roi_stride + tile.first_channel * pooled.channel_stride +
              tile.first_bin * pooled.bin_stride;
      if (Rule::dots(problem)) return add_to_dots(tile, shared, data);
      write(tile, shared, data);
    });
  }

  // Bin i of the tile uses row entry (first_column + i) / bin_columns and column entry i %
  // bin_columns.
  TORCHROI_DEVICE void tabulate(const Tile& tile, Shared& shared) const {
    const int entry = thread_index() % kBins, width = problem.bin_columns;
    const bool is_row = thread_index() < kBins;
    const int entries =
        is_row ? (tile.first_column + tile.bins - 1) / width + 1 : minimum(tile.bins, width);
    if (thread_index() >= 2 * kBins || entry >= entries) return;
    const auto placed = place_roi<T>(problem, tile.roi);
    if (thread_index() == 0) shared.placed = placed, assert_names_image(placed.roi.image);
    if (is_row) {
      Rule::tabulate(placed.y, int(uint32_t(tile.first_bin) / uint32_t(width)) + entry,
                     shared.rows[entry]);
    } else {
      Rule::tabulate(placed.x, (tile.first_column + entry) % width, shared.columns[entry]);
    }
  }

  template <class S>
  TORCHROI_DEVICE void pool(const Tile& tile, const FeatureMap& map, const S* data,
                            Shared& shared) const {
    const Roi<T>& roi = shared.placed.roi;
    const int packs = (tile.channels + kPack - 1) / kPack, width = problem.bin_columns;
    const bool whole = has_whole_packs(map, problem.channels);
    for (int item = thread_index(); item < packs * tile.bins; item += kThreads) {
      // Neighbouring lanes take whatever is neighbouring in memory.
      const int pack = map.channel_stride == 1 ? item % packs : item / tile.bins;
      const int bin = map.channel_stride == 1 ? item / packs : item % tile.bins;
      T values[kPack];
      int32_t indices[kPack];
#pragma unroll
      for (int c = 0; c < kPack; ++c) values[c] = T(NAN), indices[c] = -1;
      if (roi.finite && roi.image >= 0) {
        const PackSource<S> source{data + roi.image * map.image_stride +
                                       (tile.first_channel + pack * kPack) * map.channel_stride,
                                   map.row_stride,
                                   map.column_stride,
                                   {map.channel_stride, tile.channels - pack * kPack, whole}};
        Rule::pool(shared.placed, shared.rows[(tile.first_column + bin) / width],
                   shared.columns[bin % width], source, values, indices);
      }
#pragma unroll
      for (int c = 0; c < kPack; ++c) {
        shared.values[pack * kPack + c][bin] = values[c];
        if constexpr (Rule::kIndexed) shared.indices[pack * kPack + c][bin] = indices[c];
      }
    }
  }

  template <class S>
  TORCHROI_DEVICE void add_to_dots(const Tile& tile, const Shared& shared, const S* pooled) const {
    const int channel = thread_index();
    if (channel >= tile.channels) return;
    pooled += channel * problem.pooled.channel_stride;
    T& total = Rule::dots(problem)[tile.roi * problem.channels + tile.first_channel + channel];
    T dot = first_tile == 0 ? T(0) : total;
    for (int bin = 0; bin < tile.bins; ++bin)
      dot += shared.values[channel][bin] * decode<T>(pooled[bin * problem.pooled.bin_stride]);
    total = dot;
  }

  template <class S>
  TORCHROI_DEVICE void write(const Tile& tile, const Shared& shared, S* output) const {
    const int bin = thread_index() % kBins;
    for (int channel = thread_index() / kBins; channel < tile.channels && bin < tile.bins;
         channel += kThreads / kBins) {
      store(output + channel * bins + bin, shared.values[channel][bin]);
      if constexpr (Rule::kIndexed) {
        problem.argmax[(tile.roi * problem.channels + tile.first_channel + channel) * bins +
                       tile.first_bin + bin] = shared.indices[channel][bin];
      }
    }
  }
};

}  // namespace
}  // namespace torchroi
