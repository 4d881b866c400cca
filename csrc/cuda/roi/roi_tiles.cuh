// Forward pooling, for all levels in one launch. A block takes one RoI, a slab of channels and a
// tile of bins, and pools in two passes. The first reduces each bin row's pixels, column by column,
// to cells in shared memory; the second reduces cells to bins. So lanes run along whatever is
// contiguous in the map, and then along the output.
#pragma once

#include "cuda/roi/roi_taps.cuh"

namespace torchroi {
namespace {

// Division as one multiplication, for a dividend whose product with the divisor is under 2^31.
struct Divisor {
  int value;
  unsigned inverse;

  static TORCHROI_DEVICE Divisor of(int value) { return {value, (1u << 31) / value + 1}; }

  // Replaces `number` by the quotient, and returns the remainder.
  TORCHROI_DEVICE int divide(int& number) const {
    const int dividend = number;
    number = int(__umulhi(2 * dividend, inverse));
    return dividend - number * value;
  }
};

// `Rule` provides Problem, Axis, kWidth (channels in a pack), a Cell with their `values`, and:
//   start(pixel)                        a cell before its first pixel, or with -1 if it has none
//   add(cell, weight, values, pixel)    the first pass
//   start_bin(finite, empty)
//   merge(cell, weight, other)          the second pass
//   write_more(problem, cell, offset, stride)
//   dots(problem)                       null unless dot products are wanted
template <class T, class Rule>
struct PoolTiles {
  using Cell = typename Rule::Cell;
  static constexpr int kThreads = 128, kWidth = Rule::kWidth, kMostPacks = 64;
  static constexpr int kResidentBlocks = sizeof(T) == 8      ? 1
                                         : sizeof(Cell) > 16 ? resident_blocks(5, 4)
                                                             : resident_blocks(7, 4);
  static constexpr int kCells = 100 * kThreads / sizeof(Cell);
  static_assert(kCells > kTableTaps);
  static constexpr int kLineOfPacks = 8;  // a cache line

  // Even what the arguments hold is read from here. Otherwise the compiler would keep all that
  // follows from them in registers, across every loop.
  struct Tile {
    PlacedRoi<T, typename Rule::Axis> placed;
    FeatureMap map;  // from the tile's image and first channel on, with strides in bytes
    bool channels_last;
    bool whole_packs;
    Pooled pooled;
    int64_t first_output, first_dot;
    int bin_columns, packs;
    int last_channel;  // of a pack. The last pack may overlap the one before.
    Span rows, columns;
  };
  // The bin rows and packs whose cells fit at once. A cell is at pack * plane + row * width +
  // column. In each pass a thread works out one cell's or bin's taps, and takes every so many packs
  // of it.
  struct Rounds {
    Divisor rows, width, columns, cell_threads;
    int packs, plane, bin_threads;
  };
  struct Round {
    Span rows, packs;  // in the table, and in the tile
  };
  struct Shared {
    Tile tile;
    TapTables<T> tables;
    Rounds rounds;
    Cell cells[kCells];
    Cell carried[kMostPacks];  // from part to part of a bin, or dot products so far
  };
  typename Rule::Problem problem;
  int tile_rows, tile_columns, tile_packs;

  static void run(const typename Rule::Problem& problem, Runtime& runtime) {
    constexpr int kBinsInBlock = 784;
    const auto evenly = [](int bins) { return int(ceil_div(bins, ceil_div(bins, kTableBins))); };
    PoolTiles kernel{problem, evenly(problem.bin_rows), evenly(problem.bin_columns), 0};
    const int lines = kBinsInBlock / (kernel.tile_rows * kernel.tile_columns * kLineOfPacks);
    kernel.tile_packs = clamp(lines * kLineOfPacks, int(kLineOfPacks), int(kMostPacks));
    while (kernel.blocks() < kEnoughBlocks && kernel.tile_packs >= 2 * kLineOfPacks)
      kernel.tile_packs /= 2;
    for (int* side : {&kernel.tile_rows, &kernel.tile_columns}) {
      while (kernel.blocks() < kEnoughBlocks && *side > 1) *side = (*side + 1) / 2;
    }
    // One block adds up all of a dot product, in order.
    if (Rule::dots(problem))
      kernel.tile_rows = problem.bin_rows, kernel.tile_columns = problem.bin_columns;
    launch(runtime, kernel, kernel.blocks());
  }

  int64_t blocks() const {
    return ceil_div(problem.channels, tile_packs * kWidth) * problem.roi_count *
           ceil_div(problem.bin_rows, tile_rows) * ceil_div(problem.bin_columns, tile_columns);
  }

  // Slabs change slowest, so that blocks running together read the same planes from the cache.
  TORCHROI_DEVICE void locate(int64_t block, Tile& tile) const {
    const auto take = [&](int bins, int side) {
      if (side == bins) return Span{0, bins};
      const int tiles = (bins + side - 1) / side, first = int(block % tiles) * side;
      block /= tiles;
      return Span{first, minimum(first + side, bins)};
    };
    tile.columns = take(problem.bin_columns, tile_columns);
    tile.rows = take(problem.bin_rows, tile_rows);
    const int64_t roi = block % problem.roi_count;
    const int64_t channel = block / problem.roi_count * tile_packs * kWidth;
    const auto placed = place_roi<T>(problem, roi);
    assert_names_image(placed.roi.image);
    tile.placed = placed;
    FeatureMap map = problem.levels[placed.roi.level];
    map.data = advance(map.data, map.dtype,
                       placed.roi.image * map.image_stride + channel * map.channel_stride);
    const int64_t bytes = element_bytes(map.dtype);
    const int64_t steps = problem.channels | map.row_stride | map.column_stride;
    tile.channels_last = map.channel_stride == 1;
    tile.whole_packs = map.channel_stride == 1 && steps % kWidth == 0 &&
                       (uintptr_t(map.data) & (kWidth * bytes - 1)) == 0;
    map.channel_stride *= bytes, map.row_stride *= bytes, map.column_stride *= bytes;
    tile.map = map;
    tile.pooled = problem.pooled, tile.bin_columns = problem.bin_columns;
    tile.first_output = roi * problem.pooled.roi_stride + channel * problem.pooled.channel_stride;
    tile.first_dot = roi * problem.channels + channel;
    const int channels = int(minimum<int64_t>(tile_packs * kWidth, problem.channels - channel));
    tile.packs = (channels + kWidth - 1) / kWidth, tile.last_channel = channels - kWidth;
  }

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    if (Rule::dots(problem) && thread_index() < kMostPacks) shared.carried[thread_index()] = {};
    if (thread_index() == 0) locate(block, shared.tile), shared.tables.last = true;
    __syncwarp();
    // Little is kept from round to round, since the passes need the registers.
    for (int row = 0, pack = 0;;) {
      if (row == 0 && pack == 0) {
        if (warp_index() == 0) plan_step(shared);
        __syncthreads();
      }
      first_pass(round_at(row, pack, shared), shared);
      __syncthreads();
      second_pass(round_at(row, pack, shared), shared);
      row += shared.rounds.rows.value;
      if (row >= shared.tables.y.bins.size()) row = 0, pack += shared.rounds.packs;
      if (pack >= shared.tile.packs) pack = 0;
      if (row == 0 && pack == 0 && shared.tables.last) break;
      __syncthreads();
    }
    if (Rule::dots(problem)) write_dots(shared);
  }

  static TORCHROI_DEVICE Round round_at(int row, int pack, const Shared& shared) {
    return {{row, minimum(row + shared.rounds.rows.value, shared.tables.y.bins.size())},
            {pack, minimum(pack + shared.rounds.packs, shared.tile.packs)}};
  }

  static TORCHROI_DEVICE void plan_step(Shared& shared) {
    const Tile& tile = shared.tile;
    shared.tables.fill(tile.placed, tile.rows, tile.columns);
    if (lane_index() > 0) return;
    const int width = maximum(shared.tables.width, 1), columns = shared.tables.x.bins.size();
    // Channels-last pixels are read by whole cache lines, even if bin rows must take turns.
    const bool by_pack = tile.channels_last;
    const int fewest_packs = minimum(by_pack ? 2 * kLineOfPacks : 4, tile.packs);
    const int rows =
        in_even_rounds(shared.tables.y.bins.size(), (kCells / fewest_packs - 1) / width);
    const int plane = rows * width | 1;  // odd, to spread packs over the banks
    const int room = kCells / plane;
    const int packs = by_pack && room >= fewest_packs && room < tile.packs
                          ? room / fewest_packs * fewest_packs
                          : in_even_rounds(tile.packs, room);
    const int cell_threads = maximum(kThreads / (rows * width), by_pack ? int(kLineOfPacks) : 1);
    shared.rounds = {
        Divisor::of(rows),
        Divisor::of(width),
        Divisor::of(columns),
        Divisor::of(
            minimum(by_pack ? cell_threads / kLineOfPacks * kLineOfPacks : cell_threads, packs)),
        packs,
        plane,
        clamp(kThreads / (rows * columns), 1, packs)};
  }

  // How many of `count` to take at a time, with room for `most`.
  static TORCHROI_DEVICE int in_even_rounds(int count, int most) {
    if (count <= most) return count;
    return most <= 1 ? 1 : (count - 1) / ((count - 1) / most + 1) + 1;
  }

  static TORCHROI_DEVICE void first_pass(Round round, Shared& shared) {
    const FeatureMap& map = shared.tile.map;
    visit_storage<T>(in_global_memory(map.data), map.dtype, [&](auto* data) {
      if (kWidth > 1 && shared.tile.whole_packs)
        return reduce_rows<(kWidth > 1)>(round, data, shared);
      reduce_rows<false>(round, data, shared);
    });
  }

  TORCHROI_DEVICE void second_pass(Round round, Shared& shared) const {
    const Pooled& pooled = shared.tile.pooled;
    visit_storage<T>(in_global_memory(pooled.data), pooled.dtype, [&](auto* data) {
      if (Rule::dots(problem)) return add_to_dots(round, data, shared);
      write_bins(round, data, shared);
    });
  }

  static TORCHROI_DEVICE int channel_of(int pack, const Tile& tile) {
    return minimum(pack * kWidth, tile.last_channel);
  }

  template <bool Whole, class S>
  static TORCHROI_DEVICE void reduce_rows(Round round, const S* data, Shared& shared) {
    const FeatureMap& map = shared.tile.map;
    const TapTables<T>& tables = shared.tables;
    const Rounds& rounds = shared.rounds;
    const bool by_pack = Whole || shared.tile.channels_last;
    const Divisor fastest = by_pack ? rounds.cell_threads : rounds.width;
    const Divisor middle = by_pack ? rounds.width : rounds.rows;
    const int slowest = by_pack ? round.rows.size() : rounds.cell_threads.value;
    const int items = tables.width ? fastest.value * middle.value * slowest : 0;
#pragma unroll 1
    for (int item = thread_index(); item < items; item += kThreads) {
      int c = item;
      const int a = fastest.divide(c), b = middle.divide(c);
      const int column = by_pack ? b : a, row = by_pack ? c : b, pack = by_pack ? a : c;
      if (row >= round.rows.size()) continue;
      const int x = tables.sparse ? tables.x.taps[column].index : tables.first_column + column;
      reduce_cells<Whole>({round.packs.begin + pack, round.packs.end}, round.rows.begin + row, x,
                          bytes_after(data, unsigned(x) * map.column_stride),
                          &shared.cells[pack * rounds.plane + row * rounds.width.value + column],
                          shared);
    }
  }

  // Several rows are requested before any is used. Neighbouring bin rows share some, which they
  // then find in the cache.
  template <bool Whole, class S>
  static TORCHROI_DEVICE void reduce_cells(Span packs, int row, int x, const S* column, Cell* cells,
                                           const Shared& shared) {
    constexpr int kTogether = kWidth > 1 ? 4 : 6;
    const FeatureMap& map = shared.tile.map;
    const AxisTable<T>& table = shared.tables.y;
    const int count = table.counts[row], step = shared.rounds.cell_threads.value;
    const int cell_step = step * shared.rounds.plane, last_channel = shared.tile.last_channel;
    const int64_t channel_stride = Whole ? sizeof(S) : map.channel_stride;
#pragma unroll 1
    for (int done = 0; done == 0 || done < count; done += kTogether) {
      const Tap<T>* taps = table.taps + row * table.stride + done;
      const int left = count - done;
      T weights[kTogether];
      int pixels[kTogether];
      const S* sources[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const Tap<T> tap = i < left ? taps[i] : Tap<T>{};
        weights[i] = tap.weight, pixels[i] = int(unsigned(tap.index) * map.width + x);
        sources[i] = bytes_after(column, unsigned(tap.index) * map.row_stride);
      }
      // Left unset, these would count as live throughout the kernel.
      Pack<S, kWidth> values[kTogether] = {};
      Cell* target = cells;
#pragma unroll 1
      for (int pack = packs.begin; pack < packs.end; pack += step, target += cell_step) {
        const int64_t offset = minimum(pack * kWidth, last_channel) * channel_stride;
        load_packs<Whole>(sources, left, offset, channel_stride, values);
        Cell cell = done > 0 ? *target : Rule::start(left > 0 ? pixels[0] : -1);
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (i < left) Rule::add(cell, weights[i], values[i], pixels[i]);
        }
        *target = cell;
      }
    }
  }

  // Which of a bin row's cells a bin reads. The first few taps stay in registers from pack to pack.
  class BinTaps {
   public:
    TORCHROI_DEVICE BinTaps(int column, const TapTables<T>& tables)
        : first_(column * tables.x.stride), count_(tables.x.counts[column]) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        held_[i] = i < count_ ? tables.cell_tap(first_ + i) : Tap<T>{};
    }

    TORCHROI_DEVICE void reduce(Cell& cell, const Cell* line, const TapTables<T>& tables) const {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i < count_) Rule::merge(cell, held_[i].weight, Cell(line[held_[i].index]));
      }
#pragma unroll 1
      for (int i = kHeld; i < count_; ++i) {
        const Tap<T> tap = tables.cell_tap(first_ + i);
        Rule::merge(cell, tap.weight, Cell(line[tap.index]));
      }
    }

   private:
    static constexpr int kHeld = 4;
    int first_, count_;
    Tap<T> held_[kHeld];
  };

  static TORCHROI_DEVICE Cell start_bin(int row, int column, const Shared& shared) {
    return Rule::start_bin(shared.tile.placed.roi.finite,
                           shared.tables.y.counts[row] == 0 || shared.tables.x.counts[column] == 0);
  }

  static TORCHROI_DEVICE int64_t bin_offset(int row, int column, const Shared& shared) {
    const Tile& tile = shared.tile;
    const int64_t bin = int64_t(shared.tables.y.bins.begin + row) * tile.bin_columns +
                        (shared.tables.x.bins.begin + column);
    return tile.first_output + bin * tile.pooled.bin_stride;
  }

  template <class S>
  TORCHROI_DEVICE void write_bins(Round round, S* output, Shared& shared) const {
    const Divisor columns = shared.rounds.columns, rows = shared.rounds.rows;
    const int step = shared.rounds.bin_threads, plane = shared.rounds.plane;
    const int last_channel = shared.tile.last_channel;
    const bool begins = shared.tables.begins_bins(), ends = shared.tables.ends_bins();
    const int64_t bins = shared.tile.pooled.channel_stride;
#pragma unroll 1
    for (int item = thread_index(); item < step * rows.value * columns.value; item += kThreads) {
      int pack = item;
      const int column = columns.divide(pack), row = rows.divide(pack);
      if (row >= round.rows.size()) continue;
      const BinTaps taps(column, shared.tables);
      const Cell start = start_bin(round.rows.begin + row, column, shared);
      const Cell* line = shared.cells + pack * plane + row * shared.rounds.width.value;
      const int64_t bin = bin_offset(round.rows.begin + row, column, shared);
#pragma unroll 1
      for (pack += round.packs.begin; pack < round.packs.end; pack += step, line += step * plane) {
        Cell cell = begins ? start : shared.carried[pack];
        taps.reduce(cell, line, shared.tables);
        if (!ends) {
          shared.carried[pack] = cell;
          continue;
        }
        const int64_t offset = bin + minimum(pack * kWidth, last_channel) * bins;
        S* target = output + offset;
#pragma unroll
        for (int c = 0; c < kWidth; ++c) store(target, cell.values[c]), target += bins;
        Rule::write_more(problem, cell, offset, bins);
      }
    }
  }

  // A warp for each pack. Products are linear, so parts of bins need no special care.
  template <class S>
  static TORCHROI_DEVICE void add_to_dots(Round round, const S* pooled, Shared& shared) {
    const Divisor columns = shared.rounds.columns;
    for (int pack = warp_index(); pack < round.packs.size(); pack += kThreads / kWarp) {
      Pack<T, kWidth> dots{};
      for (int bin = lane_index(); bin < round.rows.size() * columns.value; bin += kWarp) {
        int row = bin;
        const int column = columns.divide(row);
        Cell cell = start_bin(round.rows.begin + row, column, shared);
        const Cell* line =
            shared.cells + pack * shared.rounds.plane + row * shared.rounds.width.value;
        BinTaps(column, shared.tables).reduce(cell, line, shared.tables);
        const int64_t stride = shared.tile.pooled.channel_stride;
        const S* grads = pooled + bin_offset(round.rows.begin + row, column, shared) +
                         channel_of(round.packs.begin + pack, shared.tile) * stride;
#pragma unroll
        for (int c = 0; c < kWidth; ++c) dots[c] += cell.values[c] * decode<T>(grads[c * stride]);
      }
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        const T dot = warp_sum(dots[c]);
        if (lane_index() == 0) shared.carried[round.packs.begin + pack].values[c] += dot;
      }
    }
  }

  TORCHROI_DEVICE void write_dots(const Shared& shared) const {
    __syncthreads();
    const Tile& tile = shared.tile;
    T* dots = Rule::dots(problem) + tile.first_dot;
    for (int channel = thread_index(); channel < tile.last_channel + kWidth; channel += kThreads) {
      const int pack = channel / kWidth;
      dots[channel] = shared.carried[pack].values[channel - channel_of(pack, tile)];
    }
  }
};

// Packs are whole, so with too few channels for one each channel goes alone.
template <class T, template <class, int> class Rule, class Problem>
void pool_tiles(const Problem& problem, Runtime& runtime) {
  if (problem.channels < kPack<T>) return PoolTiles<T, Rule<T, 1>>::run(problem, runtime);
  PoolTiles<T, Rule<T, kPack<T>>>::run(problem, runtime);
}

}  // namespace
}  // namespace torchroi
