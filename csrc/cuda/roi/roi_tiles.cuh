// Forward pooling, for RoIAlign and RoIPool, with all levels in one launch.
//
// A block computes one tile of the output: a rectangle of one RoI's bins, in a range of channels.
// A thread handles channels a pack at a time (four floats), since they share all their geometry.
//
// Both ops are separable: a bin can be reduced down its columns first, and then across. So there
// are two passes, which meet in shared memory. Between them is a cell for each bin row and each
// column of the map:
//
//     pixels                    cells                     bins
//     a a a b b b c c c
//     a a a b b b c c c   ->    a a a b b b c c c   ->    A B C
//     d d d e e e f f f         d d d e e e f f f         D E F
//     d d d e e e f f f
//                  roi_tiles_cells.cuh      roi_tiles_bins.cuh
//
// This lets a warp's lanes run along whatever is contiguous in the map while they read, and along
// the output while they write. A thread that reduced a whole bin could only do the second.
//
// Shared memory is small, so a block goes through its tile in two nested loops:
//
//     for each page:      the bins whose taps fit in the tables                roi_taps.cuh
//       for each round:   the page's bin rows and packs whose cells fit        roi_tiles_plan.cuh
//         pixels to cells, a barrier, cells to bins
//
// However the work is cut, each bin meets its pixels in the same order, so a RoI's result does not
// depend on the other RoIs.
#pragma once

#include "cuda/roi/roi_tiles_bins.cuh"
#include "cuda/roi/roi_tiles_cells.cuh"

namespace torchroi {
namespace {

// `Rule` says what is computed. It has:
//   Problem, Axis                            the op's problem, and its geometry along one axis
//   kWidth                                   channels in a pack
//   kPoolsMasks                              whether maps may be masks; then it also has `cap`
//   Cell                                     a cell or a bin, with a pack of `values`
//   start_cell(pixel)                        a cell before its first pixel, which is -1 if none
//   add_pixel(cell, weight, values, pixel)   the first pass
//   start_bin(finite, empty)                 a bin before its first cell
//   add_cell(bin, weight, cell)              the second pass
//   write_argmax(problem, bin, offset, channel_stride)
//   dots(problem)                            where dot products go, or null to store the bins
template <class T, class Rule>
struct PoolTiles {
  using Shared = TileMemory<T, Rule>;
  static constexpr int kThreads = kTileThreads;
  // Cells with an argmax are twice as large, and need more registers.
  static constexpr int kResidentBlocks = sizeof(T) == 8                     ? 1
                                         : sizeof(typename Rule::Cell) > 16 ? resident_blocks(5, 4)
                                                                            : resident_blocks(7, 4);
  typename Rule::Problem problem;
  TileSize tile_size;

  static void run(const typename Rule::Problem& problem, Runtime& runtime) {
    // One block adds up all of a dot product, so that the order is fixed.
    const bool all_bins_together = Rule::dots(problem) != nullptr;
    const TileSize size = choose_tile_size<Rule::kWidth>(problem, all_bins_together);
    launch(runtime, PoolTiles{problem, size}, count_tiles<Rule::kWidth>(problem, size));
  }

  TORCHROI_DEVICE void operator()(int64_t block, Shared& memory) const {
    if (Rule::dots(problem) && thread_index() < kMostTilePacks) memory.carried[thread_index()] = {};
    if (thread_index() == 0) {
      locate_tile(problem, tile_size, block, memory.tile);
      memory.page.rewind();
    }
    __syncwarp();

    // The two loops are written as one, and only the round's first row and pack stay in registers,
    // because the passes need all the others.
    int row = 0;
    int pack = 0;
    while (true) {
      if (row == 0 && pack == 0) {
        if (warp_index() == 0) turn_page(memory);
        __syncthreads();
      }
      fill_cells(memory.round_from(row, pack), memory);
      __syncthreads();
      use_cells(memory.round_from(row, pack), memory);

      row += memory.round_size.rows.value;
      if (row >= memory.page.y.bins.size()) {
        row = 0;
        pack += memory.round_size.packs;
      }
      if (pack >= memory.tile.packs) pack = 0;
      if (row == 0 && pack == 0 && memory.page.last) break;
      __syncthreads();
    }

    if (Rule::dots(problem)) {
      __syncthreads();
      write_dots(Rule::dots(problem), memory);
    }
  }

  static TORCHROI_DEVICE void turn_page(Shared& memory) {
    memory.page.turn(memory.tile.placed, memory.tile.rows, memory.tile.columns);
    if (lane_index() == 0) memory.round_size = choose_round_size(memory);
  }

  TORCHROI_DEVICE void use_cells(Round round, Shared& memory) const {
    const Pooled& pooled = memory.tile.pooled;
    visit_floats<T>(in_global_memory(pooled.data), pooled.dtype, [&](auto* data) {
      if (Rule::dots(problem)) return add_to_dots(data, round, memory);
      write_bins(problem, data, round, memory);
    });
  }
};

// Every pack must be full, so with too few channels for one, a "pack" is a single channel.
const Route kPackedChannels("cuda_pool_packed_channels");

template <class T, template <class, int> class Rule, class Problem>
void pool_tiles(const Problem& problem, Runtime& runtime) {
  if (problem.channels >= kPack<T> && kPackedChannels.taken_if(true)) {
    PoolTiles<T, Rule<T, kPack<T>>>::run(problem, runtime);
  } else {
    PoolTiles<T, Rule<T, 1>>::run(problem, runtime);
  }
}

}  // namespace
}  // namespace torchroi
