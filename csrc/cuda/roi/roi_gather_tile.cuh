// Backward pooling's tiles: which pixels a block owns, and how it writes them. Start with
// roi_gather.cuh, which defines the words.
#pragma once

#include "cuda/support/indexing.cuh"
#include "cuda/support/storage.cuh"
#include "ops/roi/problem.h"

namespace torchroi {
namespace {

// A tile is kWarp pixels wide. Its other sizes are what shared memory allows: in float32, 8 rows
// and 32 channels.
template <class T>
constexpr int kTileRows = 32 / sizeof(T);
template <class T>
constexpr int kTileChannels = 128 / sizeof(T);

struct GatherTile {
  int level;
  int image;
  int channels;
  int split;  // which of the blocks that share the tile this is
  int64_t first_channel;
  Span rows, columns;  // of pixels
};

// One row of a tile, by pixel and channel. With the padding, lanes can run along either and still
// use different banks of shared memory.
template <class T>
using RowSums = T[kWarp][kTileChannels<T> + 1];

// The tiles that cover one image of a map, in one range of channels.
template <class T>
TORCHROI_INLINE int64_t tiles_in_plane(const FeatureMap& map) {
  return ceil_div(map.height, kTileRows<T>) * ceil_div(map.width, kWarp);
}

TORCHROI_INLINE int64_t elements_in(const RoiProblem& problem, const FeatureMap& map) {
  return problem.images * problem.channels * map.height * map.width;
}

// Blocks are numbered by [level, row, column, image, split, channels], the last changing fastest.
// The last levels go first: they are usually the coarse ones, whose tiles take longest.
template <class T>
TORCHROI_DEVICE GatherTile locate_tile(const RoiProblem& problem, int64_t channel_ranges,
                                       int splits, int64_t block) {
  GatherTile tile;
  tile.first_channel = take_coordinate(block, channel_ranges) * kTileChannels<T>;
  tile.channels = int(minimum<int64_t>(kTileChannels<T>, problem.channels - tile.first_channel));
  tile.split = int(take_coordinate(block, splits));
  tile.image = int(take_coordinate(block, problem.images));
  tile.level = problem.level_count - 1;
  while (block >= tiles_in_plane<T>(problem.levels[tile.level])) {
    block -= tiles_in_plane<T>(problem.levels[tile.level]);
    --tile.level;
  }
  const FeatureMap& map = problem.levels[tile.level];
  const int left = int(take_coordinate(block, ceil_div(map.width, kWarp))) * kWarp;
  const int top = int(block) * kTileRows<T>;
  tile.rows = {top, minimum(top + kTileRows<T>, map.height)};
  tile.columns = {left, minimum(left + kWarp, map.width)};
  return tile;
}

// A warp writes its row of the tile to `data`, which is laid out like `map`. Lanes run along
// whatever is contiguous there.
template <class T, class S>
TORCHROI_DEVICE void write_row(const GatherTile& tile, const FeatureMap& map,
                               const RowSums<T>& sums, S* data) {
  // Tuned: channels. With a lane for each of fewer, too much of the warp would be idle.
  constexpr int kFewestChannelLanes = 8;
  data += tile.image * map.image_stride + tile.first_channel * map.channel_stride +
          (tile.rows.begin + warp_index()) * map.row_stride +
          tile.columns.begin * map.column_stride;
  const bool lanes_are_channels = map.channel_stride == 1 && tile.channels >= kFewestChannelLanes;
  if (lane_index() >= (lanes_are_channels ? tile.channels : tile.columns.size())) return;
  const int count = lanes_are_channels ? tile.columns.size() : tile.channels;
  const int64_t stride = lanes_are_channels ? map.column_stride : map.channel_stride;
  data += lane_index() * (lanes_are_channels ? 1 : map.column_stride);
  if (lanes_are_channels) {
#pragma unroll 8
    for (int i = 0; i < count; ++i, data += stride) store(data, sums[i][lane_index()]);
  } else {
#pragma unroll 8
    for (int i = 0; i < count; ++i, data += stride) store(data, sums[lane_index()][i]);
  }
}

// Where blocks shared tiles, adds up their copies of one level's gradient, in order. A thread takes
// one element.
template <class T>
struct AddSplits {
  static constexpr int kThreads = 256;
  using Shared = NoSharedMemory;
  const T* copies;  // [splits, size]
  int splits;
  int64_t size;
  void* gradient;
  DType dtype;

  TORCHROI_DEVICE void operator()(int64_t block, Shared&) const {
    const int64_t index = block * kThreads + thread_index();
    if (index >= size) return;
    T sum = 0;
#pragma unroll 8
    for (int split = 0; split < splits; ++split) sum += copies[split * size + index];
    visit_floats<T>(gradient, dtype, [&](auto* data) { store(data + index, sum); });
  }
};

}  // namespace
}  // namespace torchroi
