// Forward pooling's second pass, from cells to bins. Start with roi_tiles.cuh.
//
// A thread takes one bin, and reduces the cells under it, for each of several packs. Neighbouring
// lanes take neighbouring bins, so that a warp's stores coalesce.
//
// The gradient for the boxes needs only each channel's dot product with the gradient for the bins.
// Then bins are not stored: a warp takes a pack, its lanes take the bins, and they add up products.
#pragma once

#include "cuda/roi/roi_tiles_plan.cuh"

namespace torchroi {
namespace {

// One bin column's taps on a row of cells. The first few stay in registers from pack to pack.
template <class T, class Rule>
class BinTaps {
  using Cell = typename Rule::Cell;

 public:
  TORCHROI_DEVICE BinTaps(int column, const TapPage<T>& page)
      : first_(column * page.x.stride), count_(page.x.counts[column]) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = i < count_ ? page.column_tap(first_ + i) : Tap<T>{};
  }

  // Each cell is copied, so that one wide load fetches it.
  TORCHROI_DEVICE void add_cells(Cell& bin, const Cell* cell_row, const TapPage<T>& page) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i < count_) Rule::add_cell(bin, held_[i].weight, Cell(cell_row[held_[i].index]));
    }
#pragma unroll 1
    for (int i = kHeld; i < count_; ++i) {
      const Tap<T> tap = page.column_tap(first_ + i);
      Rule::add_cell(bin, tap.weight, Cell(cell_row[tap.index]));
    }
  }

 private:
  // Tuned: taps in registers. Two samples a bin, the usual number, have at most four.
  static constexpr int kHeld = 4;
  int first_;
  int count_;
  Tap<T> held_[kHeld];
};

// In these two, `row` and `column` count bins within the page.
template <class T, class Rule>
TORCHROI_DEVICE auto start_bin(int row, int column, const TileMemory<T, Rule>& memory) {
  const bool finite = memory.tile.placed.roi.finite;
  const bool empty = memory.page.y.counts[row] == 0 || memory.page.x.counts[column] == 0;
  return Rule::start_bin(finite, empty);
}

template <class T, class Rule>
TORCHROI_DEVICE int64_t bin_offset(int row, int column, const TileMemory<T, Rule>& memory) {
  const Tile<T, Rule>& tile = memory.tile;
  const int64_t bin = int64_t(memory.page.y.bins.begin + row) * tile.bin_columns +
                      (memory.page.x.bins.begin + column);
  return tile.first_output + bin * tile.pooled.bin_stride;
}

// Jobs are numbered by [pack, row, column], where `pack` is the first of a thread's packs.
template <class T, class Rule, class S>
TORCHROI_DEVICE void write_bins(const typename Rule::Problem& problem, S* output, Round round,
                                TileMemory<T, Rule>& memory) {
  using Cell = typename Rule::Cell;
  const Divisor columns = memory.round_size.columns;
  const Divisor rows = memory.round_size.rows;
  const int pack_step = memory.round_size.bin_threads;
  const int pack_stride = memory.round_size.pack_stride;
  const int last_pack_start = memory.tile.last_pack_start;
  const bool begins_bins = memory.page.begins_bins();
  const bool ends_bins = memory.page.ends_bins();
  const int64_t channel_stride = memory.tile.pooled.channel_stride;
#pragma unroll 1
  for (int job = thread_index(); job < pack_step * rows.value * columns.value;
       job += kTileThreads) {
    int first_pack = job;
    const int column = take_coordinate(first_pack, columns);
    const int row = take_coordinate(first_pack, rows);
    if (row >= round.rows.size()) continue;
    const BinTaps<T, Rule> taps(column, memory.page);
    const Cell fresh = start_bin(round.rows.begin + row, column, memory);
    const Cell* cell_row =
        memory.cells + first_pack * pack_stride + row * memory.round_size.width.value;
    const int64_t own_offset = bin_offset(round.rows.begin + row, column, memory);
#pragma unroll 1
    for (int pack = round.packs.begin + first_pack; pack < round.packs.end; pack += pack_step) {
      Cell bin = begins_bins ? fresh : memory.carried[pack];
      taps.add_cells(bin, cell_row, memory.page);
      cell_row += pack_step * pack_stride;
      if (!ends_bins) {
        memory.carried[pack] = bin;
        continue;
      }
      if constexpr (Rule::kPoolsMasks) {
        if (problem.cap_at_one) Rule::cap(bin, memory.tile.ceiling);
      }
      const int64_t offset =
          own_offset + pack_start<Rule::kWidth>(pack, last_pack_start) * channel_stride;
      S* target = output + offset;
#pragma unroll
      for (int c = 0; c < Rule::kWidth; ++c, target += channel_stride) store(target, bin.values[c]);
      Rule::write_argmax(problem, bin, offset, channel_stride);
    }
  }
}

// Adds the round's bins times their `grads` to `memory.carried`. The product is linear in the bin,
// so a bin that is cut into parts needs no special care.
template <class T, class Rule, class S>
TORCHROI_DEVICE void add_to_dots(const S* grads, Round round, TileMemory<T, Rule>& memory) {
  constexpr int kWidth = Rule::kWidth;
  const RoundSize& size = memory.round_size;
  const Divisor columns = size.columns;
  for (int pack = warp_index(); pack < round.packs.size(); pack += kTileThreads / kWarp) {
    Pack<T, kWidth> dots{};
    for (int job = lane_index(); job < round.rows.size() * columns.value; job += kWarp) {
      int row = job;
      const int column = take_coordinate(row, columns);
      auto bin = start_bin(round.rows.begin + row, column, memory);
      const auto* cell_row = memory.cells + pack * size.pack_stride + row * size.width.value;
      BinTaps<T, Rule>(column, memory.page).add_cells(bin, cell_row, memory.page);
      const int64_t stride = memory.tile.pooled.channel_stride;
      const S* own_grads =
          grads + bin_offset(round.rows.begin + row, column, memory) +
          pack_start<kWidth>(round.packs.begin + pack, memory.tile.last_pack_start) * stride;
#pragma unroll
      for (int c = 0; c < kWidth; ++c) dots[c] += bin.values[c] * decode<T>(own_grads[c * stride]);
    }
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      const T dot = warp_sum(dots[c]);
      if (lane_index() == 0) memory.carried[round.packs.begin + pack].values[c] += dot;
    }
  }
}

template <class T, class Rule>
TORCHROI_DEVICE void write_dots(T* dots, const TileMemory<T, Rule>& memory) {
  constexpr int kWidth = Rule::kWidth;
  const Tile<T, Rule>& tile = memory.tile;
  dots += tile.first_dot;
  for (int c = thread_index(); c < tile.last_pack_start + kWidth; c += kTileThreads) {
    const int pack = c / kWidth;
    dots[c] = memory.carried[pack].values[c - pack_start<kWidth>(pack, tile.last_pack_start)];
  }
}

}  // namespace
}  // namespace torchroi
