// Forward pooling's first pass, from pixels to cells. Start with roi_tiles.cuh.
//
// A thread takes one bin row and one column of the map, and reduces the pixels there to a cell, for
// each of several packs. Neighbouring lanes take whatever is contiguous in the map, so that a
// warp's loads coalesce: columns for an NCHW map, and packs for a channels-last one.
#pragma once

#include "cuda/roi/roi_tiles_plan.cuh"

namespace torchroi {
namespace {

// One thread's work: for every `cell_threads`-th of `packs`, the cell at this row and column.
template <class S, class Cell>
struct CellJob {
  Span packs;
  int row;  // of bins, counted within the page
  int map_column;
  const S* column_top;  // that column's pixel in row 0, in the tile's first channel
  Cell* first_cell;
};

// Several of the map's rows are requested before any is used, which hides the wait for memory.
// Neighbouring bin rows share some of them, and find those in the cache.
template <bool Aligned, class T, class Rule, class S>
TORCHROI_DEVICE void reduce_pixels(const CellJob<S, typename Rule::Cell> job,
                                   const TileMemory<T, Rule>& memory) {
  using Cell = typename Rule::Cell;
  constexpr int kWidth = Rule::kWidth;
  // Tuned: rows in flight. Each takes a pack's worth of registers.
  constexpr int kRowsAtOnce = kWidth > 1 ? 4 : 6;
  const FeatureMap& map = memory.tile.map;
  const AxisTaps<T>& table = memory.page.y;
  const int tap_count = table.counts[job.row];
  const int pack_step = memory.round_size.cell_threads.value;
  const int cell_step = pack_step * memory.round_size.pack_stride;
  const int last_pack_start = memory.tile.last_pack_start;
  const int64_t channel_stride = Aligned ? sizeof(S) : map.channel_stride;
  // A bin row with no taps still goes round once, to start its cells.
#pragma unroll 1
  for (int done = 0; done == 0 || done < tap_count; done += kRowsAtOnce) {
    const Tap<T>* taps = table.taps + job.row * table.stride + done;
    const int remaining = tap_count - done;
    T weights[kRowsAtOnce];
    int pixels[kRowsAtOnce];  // row * width + column, for RoIPool's argmax
    const S* sources[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const Tap<T> tap = i < remaining ? taps[i] : Tap<T>{};
      weights[i] = tap.weight;
      pixels[i] = int(unsigned(tap.index) * map.width + job.map_column);
      sources[i] = bytes_after(job.column_top, unsigned(tap.index) * map.row_stride);
    }
    // Left unset, these would hold their registers throughout the kernel.
    Pack<S, kWidth> values[kRowsAtOnce] = {};
    Cell* target = job.first_cell;
#pragma unroll 1
    for (int pack = job.packs.begin; pack < job.packs.end; pack += pack_step) {
      const int64_t offset = pack_start<kWidth>(pack, last_pack_start) * channel_stride;
      load_packs<Aligned>(sources, remaining, offset, channel_stride, values);
      Cell cell = done > 0 ? *target : Rule::start_cell(remaining > 0 ? pixels[0] : -1);
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        if (i < remaining) Rule::add_pixel(cell, weights[i], values[i], pixels[i]);
      }
      *target = cell;
      target += cell_step;
    }
  }
}

// Deals out the jobs. They are numbered by [row, column, pack] on a channels-last map and otherwise
// by [pack, row, column], the last changing fastest. Here `pack` is the first of a thread's packs.
template <bool Aligned, class T, class Rule, class S>
TORCHROI_DEVICE void fill_cells_from(const S* data, Round round, TileMemory<T, Rule>& memory) {
  const RoundSize& size = memory.round_size;
  const bool channels_last = Aligned || memory.tile.channels_last;
  const Divisor inner_count = channels_last ? size.cell_threads : size.width;
  const Divisor middle_count = channels_last ? size.width : size.rows;
  const int outer_count = channels_last ? round.rows.size() : size.cell_threads.value;
  const int jobs = memory.page.width ? inner_count.value * middle_count.value * outer_count : 0;
#pragma unroll 1
  for (int job = thread_index(); job < jobs; job += kTileThreads) {
    int outer = job;
    const int inner = take_coordinate(outer, inner_count);
    const int middle = take_coordinate(outer, middle_count);
    const int column = channels_last ? middle : inner;
    const int row = channels_last ? outer : middle;
    const int pack = channels_last ? inner : outer;
    if (row >= round.rows.size()) continue;
    const int map_column = memory.page.map_column(column);
    const CellJob<S, typename Rule::Cell> own{
        .packs = {round.packs.begin + pack, round.packs.end},
        .row = round.rows.begin + row,
        .map_column = map_column,
        .column_top = bytes_after(data, unsigned(map_column) * memory.tile.map.column_stride),
        .first_cell = &memory.cells[pack * size.pack_stride + row * size.width.value + column]};
    reduce_pixels<Aligned>(own, memory);
  }
}

template <class T, class Rule>
TORCHROI_DEVICE void fill_cells(Round round, TileMemory<T, Rule>& memory) {
  const auto fill = [&](const auto* data) {
    if constexpr (Rule::kWidth > 1) {
      if (memory.tile.aligned_packs) return fill_cells_from<true>(data, round, memory);
    }
    fill_cells_from<false>(data, round, memory);
  };
  const FeatureMap& map = memory.tile.map;
  if constexpr (Rule::kPoolsMasks) {
    visit_storage<T>(in_global_memory(map.data), map.dtype, fill);
  } else {
    visit_floats<T>(in_global_memory(map.data), map.dtype, fill);
  }
}

}  // namespace
}  // namespace torchroi
