// Backward pooling, for RoIAlign and RoIPool, with all levels in one launch.
//
// The usual method scatters each bin's gradient to its pixels with float atomics. This one gathers:
// a block owns a tile of the gradient for the map, adds up what every RoI gives it in index order,
// and writes each pixel once. So there is no zero fill, and every run gives the same bits.
//
// A tile is 8 rows of 32 pixels in 32 channels (in float32), and each warp owns one row:
//
//              32 pixels
//     warp 0   . . . . . . . .
//     warp 1   . . +-------+ .    A RoI's bins are taken a window at a time: up to 16 by 16,
//     warp 2   . . |  RoI  | .    so usually all of them.
//     ...      . . +-------+ .
//
// A block's work is:
//
//     for each 1,024 RoIs:
//       list those that reach the tile                                    roi_gather_search.cuh
//       in turns, until their windows run out:
//         each warp prepares one window: which bins cover which pixels    roi_gather_window.cuh
//         a barrier
//         each warp adds all those windows, in order, to its own row
//     each warp writes its row                                            roi_gather_tile.cuh
//
// So a window's geometry is worked out once for the block, and no two warps add to the same sum.
//
// Small maps have too few tiles to fill the device. Then each tile is split among several blocks,
// which take different windows and write their own copy of it. A last kernel adds up the copies.
#pragma once

#include "cuda/roi/roi_gather_search.cuh"
#include "cuda/roi/roi_gather_window.cuh"

namespace torchroi {
namespace {

const Route kSplitTiles("cuda_gather_split_tiles");

// How many blocks share each tile: enough to fill the device, if each still gets a turn's work.
inline int choose_splits(int64_t tiles, int64_t turns_in_image) {
  // Tuned: blocks for one tile. The last kernel adds up their copies one after another.
  constexpr int64_t kMostSplits = 256;
  const int64_t wanted = minimum(kEnoughBlocks / tiles, turns_in_image);
  return kSplitTiles.taken_if(wanted > 1) ? int(clamp<int64_t>(wanted, 2, kMostSplits)) : 1;
}

// An `Adder` says what is computed, and holds one thread's part of the sums. It has:
//   Problem, Axis, kResidentBlocks
//   Shared                                         with RowSums<T> sums[kTileRows<T>]
//   Adder(shared)                                  starts the sums at zero
//   prepare(problem, tile, window, axis, shared)   `axis` is y for a lane with a bin row, else x
//   add(tile, preparer, shared)                    adds the window that warp `preparer` prepared
//   finish(shared)                                 leaves the result in `sums`
template <class T, class Adder>
struct GatherTiles {
  using Problem = typename Adder::Problem;
  using Axis = typename Adder::Axis;
  static constexpr int kWarps = kTileRows<T>;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kResidentBlocks = Adder::kResidentBlocks;
  struct Shared {
    // The tile and the turn are here to leave registers for the sums.
    GatherTile tile;
    int64_t turn;
    bool prepared[kWarps];  // whether each warp had a window in this turn
    bool more_turns;
    FoundRois<kWarps> found;
    typename Adder::Shared adder;
  };
  Problem problem;
  RoiNotes<Axis> notes;
  int64_t channel_ranges;
  int windows_across;
  int windows_in_roi;
  int splits;
  T* copies[kMaxLevels];  // [splits, the level's elements], if there are several

  static void run(const Problem& problem, Runtime& runtime) {
    GatherTiles kernel{};
    kernel.problem = problem;
    kernel.notes = RoiNotes<Axis>::allocate(problem.roi_count, runtime);
    const NoteRois<T, Problem, Axis> note{problem, kernel.notes};
    launch(runtime, note, ceil_div(problem.roi_count, note.kThreads));

    kernel.channel_ranges = ceil_div(problem.channels, kTileChannels<T>);
    kernel.windows_across = int(ceil_div(problem.bin_columns, Window::kSide));
    kernel.windows_in_roi = kernel.windows_across * int(ceil_div(problem.bin_rows, Window::kSide));
    int64_t tiles = 0;
    for (int level = 0; level < problem.level_count; ++level) {
      tiles += tiles_in_plane<T>(problem.levels[level]) * problem.images * kernel.channel_ranges;
    }
    const int64_t windows = problem.roi_count * kernel.windows_in_roi;
    kernel.splits = choose_splits(tiles, windows / (problem.images * kWarps));
    if (kernel.splits == 1) return launch(runtime, kernel, tiles);

    for (int level = 0; level < problem.level_count; ++level) {
      const int64_t size = elements_in(problem, problem.levels[level]);
      kernel.copies[level] = runtime.allocate<T>(kernel.splits * size);
    }
    launch(runtime, kernel, tiles * kernel.splits);
    for (int level = 0; level < problem.level_count; ++level) {
      const FeatureMap& map = problem.levels[level];
      const int64_t size = elements_in(problem, map);
      const AddSplits<T> add{kernel.copies[level], kernel.splits, size, map.data, map.dtype};
      launch(runtime, add, ceil_div(size, add.kThreads));
    }
  }

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    if (thread_index() == 0) shared.tile = locate_tile<T>(problem, channel_ranges, splits, block);
    Adder adder(shared.adder);
    __syncthreads();
    for (int first_roi = 0; first_roi < problem.roi_count; first_roi += kSearchedRois) {
      // A search that finds anything has barriers, which publish this.
      if (thread_index() == 0) shared.turn = 0;
      if (!shared.found.search(notes, first_roi, problem.roi_count, shared.tile)) continue;
      while (true) {
        prepare_window(first_roi, shared);
        __syncthreads();
        if (thread_index() == 0) ++shared.turn;
#pragma unroll 1
        for (int preparer = 0; preparer < kWarps && shared.prepared[preparer]; ++preparer) {
          adder.add(shared.tile, preparer, shared.adder);
        }
        const bool more_turns = shared.more_turns;
        __syncthreads();
        if (!more_turns) break;
      }
    }
    adder.finish(shared.adder);
    __syncwarp();
    write_own_row(shared);
  }

  // The windows of the RoIs found are dealt out like cards: among the splits, then the warps, then
  // the turns.
  TORCHROI_DEVICE void prepare_window(int first_roi, Shared& shared) const {
    const int64_t windows = int64_t(shared.found.count) * windows_in_roi;
    const int within_turn = warp_index() * splits + shared.tile.split;
    int64_t number = shared.turn * kWarps * splits + within_turn;
    if (lane_index() == 0) shared.prepared[warp_index()] = number < windows;
    if (thread_index() == 0) shared.more_turns = number + kWarps * splits < windows;
    if (number >= windows) return;
    Window window{};
    if (windows_in_roi > 1) {
      const int within_roi = int(take_coordinate(number, windows_in_roi));
      window.first_row = within_roi / windows_across * Window::kSide;
      window.first_column = within_roi % windows_across * Window::kSide;
    }
    window.roi = first_roi + shared.found.offsets[number];
    const Axis& axis = notes.axes[2 * int64_t(window.roi) + !Window::lane_has_row()];
    Adder::prepare(problem, shared.tile, window, axis, shared.adder);
  }

  TORCHROI_DEVICE void write_own_row(const Shared& shared) const {
    const GatherTile& tile = shared.tile;
    const FeatureMap& map = problem.levels[tile.level];
    if (tile.rows.begin + warp_index() >= tile.rows.end) return;
    const RowSums<T>& sums = shared.adder.sums[warp_index()];
    if (splits > 1) {
      T* own_copy = copies[tile.level] + tile.split * elements_in(problem, map);
      return write_row<T>(tile, map, sums, own_copy);
    }
    visit_floats<T>(map.data, map.dtype, [&](auto* data) { write_row<T>(tile, map, sums, data); });
  }
};

}  // namespace
}  // namespace torchroi
