// How forward pooling cuts up its work: the output into tiles, on the host, and each page of a tile
// into rounds, on the device. Start with roi_tiles.cuh, which defines the words.
#pragma once

#include "cuda/roi/roi_checks.cuh"
#include "cuda/roi/roi_taps.cuh"
#include "cuda/support/indexing.cuh"
#include "cuda/support/storage.cuh"
#include "geometry/binning.h"
#include "geometry/sampling.h"

namespace torchroi {
namespace {

constexpr int kTileThreads = 128;
// Packs of the arithmetic type in a cache line of 128 bytes.
constexpr int kLinePacks = 8;

// Tuned: bins times packs in a tile, enough to repay working out its taps; and the most packs.
constexpr int kTileBinPacks = 784;
constexpr int kMostTilePacks = 64;
// Tuned: bytes of cells in a block. More would leave room for fewer blocks on a multiprocessor.
constexpr int kCellBytes = 12800;
// Tuned: the fewest packs in a round. A channels-last pixel is read by whole cache lines.
constexpr int kFewestRoundPacks = 4;
constexpr int kFewestRoundPacksChannelsLast = 2 * kLinePacks;

// Cuts tiles smaller, so that a few RoIs still make enough blocks to fill the device.
const Route kSmallTiles("cuda_pool_small_tiles");

// The size of every tile but those at an edge.
struct TileSize {
  int rows, columns;  // of bins
  int packs;
};

template <int Width>
int64_t count_tiles(const RoiProblem& problem, TileSize size) {
  return ceil_div(problem.channels, size.packs * Width) * problem.roi_count *
         ceil_div(problem.bin_rows, size.rows) * ceil_div(problem.bin_columns, size.columns);
}

template <int Width>
TileSize choose_tile_size(const RoiProblem& problem, bool all_bins_together) {
  const auto even_share = [](int bins) { return int(ceil_div(bins, ceil_div(bins, kPageBins))); };
  TileSize size{even_share(problem.bin_rows), even_share(problem.bin_columns), 0};
  const int lines = kTileBinPacks / (size.rows * size.columns * kLinePacks);
  size.packs = clamp(lines * kLinePacks, kLinePacks, kMostTilePacks);

  const auto too_large = [&] {
    return kSmallTiles.taken_if(count_tiles<Width>(problem, size) < kEnoughBlocks);
  };
  while (size.packs >= 2 * kLinePacks && too_large()) size.packs /= 2;
  if (all_bins_together) return {problem.bin_rows, problem.bin_columns, size.packs};
  while (size.rows > 1 && too_large()) size.rows = (size.rows + 1) / 2;
  while (size.columns > 1 && too_large()) size.columns = (size.columns + 1) / 2;
  return size;
}

// A block's tile. Even what the kernel's arguments say is copied here, into shared memory.
// Otherwise the compiler would keep all that follows from them in registers, across every loop.
template <class T, class Rule>
struct Tile {
  PlacedRoi<T, typename Rule::Axis> placed;
  FeatureMap map;  // from the tile's image and first channel on, with strides in bytes
  bool channels_last;
  bool aligned_packs;  // so that one instruction loads a pack
  Pooled pooled;
  int64_t first_output;  // the offset in `pooled` of the RoI and the tile's first channel
  int64_t first_dot;     // the same among the dot products
  int bin_columns;       // of the whole RoI
  int packs;
  int last_pack_start;  // see `pack_start`
  Span rows, columns;   // of bins
  int fewest_round_packs;
  T ceiling;  // see `capped`; RoIAlign only
};

// A pack's first channel, counted from the tile's. So that every pack is full, the last one ends at
// the last channel, and may repeat some channels of the pack before it.
template <int Width>
TORCHROI_DEVICE int pack_start(int pack, int last_pack_start) {
  return minimum(pack * Width, last_pack_start);
}

// The size of the current page's rounds, and how threads share them. In each pass a thread looks up
// the taps of one cell or bin, and then uses them for several packs.
struct RoundSize {
  Divisor rows;          // of bins
  Divisor width;         // columns of the map, and so of cells
  Divisor columns;       // of bins
  Divisor cell_threads;  // threads that share one cell's packs in the first pass
  int packs;
  int pack_stride;  // a cell is at pack * pack_stride + row * width + column
  int bin_threads;  // threads that share one bin's packs in the second pass
};

struct Round {
  Span rows;   // of bins, counted within the page
  Span packs;  // counted within the tile
};

// A block's shared memory.
template <class T, class Rule>
struct TileMemory {
  using Cell = typename Rule::Cell;
  static constexpr int kCells = kCellBytes / sizeof(Cell);
  static_assert(kCells > kPageTaps, "one bin row of one pack must fit");

  Tile<T, Rule> tile;
  TapPage<T> page;
  RoundSize round_size;
  Cell cells[kCells];
  // What each pack carries from page to page: a bin that is cut into parts, or its dot products.
  Cell carried[kMostTilePacks];

  TORCHROI_DEVICE Round round_from(int row, int pack) const {
    return {{row, minimum(row + round_size.rows.value, page.y.bins.size())},
            {pack, minimum(pack + round_size.packs, tile.packs)}};
  }
};

// Takes the fastest-changing coordinate off `block`, and returns the bins that it stands for.
TORCHROI_DEVICE Span take_bins(int64_t& block, int bins, int side) {
  if (side == bins) return {0, bins};
  const int first = int(take_coordinate(block, (bins + side - 1) / side)) * side;
  return {first, minimum(first + side, bins)};
}

// Channels change slowest, so that blocks which run together read the same planes from the cache.
template <class T, class Rule>
TORCHROI_DEVICE void locate_tile(const typename Rule::Problem& problem, const TileSize& size,
                                 int64_t block, Tile<T, Rule>& tile) {
  constexpr int kWidth = Rule::kWidth;
  tile.columns = take_bins(block, problem.bin_columns, size.columns);
  tile.rows = take_bins(block, problem.bin_rows, size.rows);
  const int64_t roi = take_coordinate(block, problem.roi_count);
  const int64_t channel = block * size.packs * kWidth;

  const auto placed = place_roi<T>(problem, roi);
  assert_names_image(placed.roi.image);
  tile.placed = placed;
  if constexpr (Rule::kPoolsMasks) {
    if (problem.cap_at_one) tile.ceiling = rounding_ceiling(problem, placed);
  }

  FeatureMap map = problem.levels[placed.roi.level];
  const int64_t offset = placed.roi.image * map.image_stride + channel * map.channel_stride;
  map.data = advance(map.data, map.dtype, offset);
  const int64_t bytes = element_bytes(map.dtype);
  const bool strides_fit = (problem.channels | map.row_stride | map.column_stride) % kWidth == 0;
  const bool address_fits = (uintptr_t(map.data) & (kWidth * bytes - 1)) == 0;
  const bool channels_last = map.channel_stride == 1;
  tile.channels_last = channels_last;
  tile.aligned_packs = channels_last && strides_fit && address_fits;
  map.channel_stride *= bytes;
  map.row_stride *= bytes;
  map.column_stride *= bytes;
  tile.map = map;

  tile.pooled = problem.pooled;
  tile.bin_columns = problem.bin_columns;
  tile.first_output = roi * problem.pooled.roi_stride + channel * problem.pooled.channel_stride;
  tile.first_dot = roi * problem.channels + channel;

  const int channels = int(minimum<int64_t>(size.packs * kWidth, problem.channels - channel));
  const int packs = (channels + kWidth - 1) / kWidth;
  tile.packs = packs;
  tile.last_pack_start = channels - kWidth;
  // A dot product is summed round by round. For its bits not to depend on the number of RoIs, the
  // rounds' rows must not depend on the tile's size.
  const int64_t most_packs = Rule::dots(problem) ? ceil_div(problem.channels, kWidth) : packs;
  const int wanted = channels_last ? kFewestRoundPacksChannelsLast : kFewestRoundPacks;
  tile.fewest_round_packs = int(minimum<int64_t>(wanted, most_packs));
}

// How many of `count` to take at a time, in as few and as even rounds as room for `most` allows.
TORCHROI_DEVICE int even_round(int count, int most) {
  if (count <= most) return count;
  if (most <= 1) return 1;
  const int rounds = (count - 1) / most + 1;
  return (count - 1) / rounds + 1;
}

// A round takes as many bin rows as leave room for the fewest packs, then as many packs as fit.
template <class T, class Rule>
TORCHROI_DEVICE RoundSize choose_round_size(const TileMemory<T, Rule>& memory) {
  constexpr int kCells = TileMemory<T, Rule>::kCells;
  const Tile<T, Rule>& tile = memory.tile;
  const int width = maximum(memory.page.width, 1);
  const int columns = memory.page.x.bins.size();
  const int fewest = tile.fewest_round_packs;
  const int rows = even_round(memory.page.y.bins.size(), (kCells / fewest - 1) / width);

  // An odd stride spreads the packs over the banks of shared memory.
  const int pack_stride = rows * width | 1;
  const int room = kCells / pack_stride;
  const bool by_whole_lines = tile.channels_last && room >= fewest && room < tile.packs;
  const int packs = by_whole_lines ? room / fewest * fewest : even_round(tile.packs, room);

  // On a channels-last map, the threads of a cell read whole cache lines between them.
  const int spare = maximum(kTileThreads / (rows * width), tile.channels_last ? kLinePacks : 1);
  const int cell_threads = tile.channels_last ? spare / kLinePacks * kLinePacks : spare;
  return {.rows = Divisor::of(rows),
          .width = Divisor::of(width),
          .columns = Divisor::of(columns),
          .cell_threads = Divisor::of(minimum(cell_threads, packs)),
          .packs = packs,
          .pack_stride = pack_stride,
          .bin_threads = clamp(kTileThreads / (rows * columns), 1, packs)};
}

}  // namespace
}  // namespace torchroi
