// The IoU family. A block takes a tile of the matrix, with its rows' boxes in shared memory. A
// thread keeps one column's box in registers and walks down the rows, so a warp reads one row's box
// at a time and writes neighbouring results. Writing them is most of the cost.
#include "cuda/boxes/iou_tiles.cuh"

namespace torchroi {
namespace {

// `Plain` fixes the kind at compile time.
template <class T, bool Plain>
struct IouForward {
  static constexpr int kThreads = kIouThreads;
  static constexpr int kResidentBlocks = sizeof(T) == 4 ? resident_blocks(8, 0) : 0;
  struct Shared {
    Box<T> rows[kThreads];
  };
  IouProblem problem;
  IouTiling tiling;

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    const IouTile tile = tiling.enter(problem, block, shared.rows);
    const int64_t column = tile.first_column + thread_index() % tiling.columns;
    if (column >= problem.columns) return;
    const IouKind kind = Plain ? IouKind::Plain : problem.kind;
    const Box<T> box = read_box<T>(problem.boxes2, tile.batch * problem.columns + column, kind);
    // A tile narrower than the block has several threads on each column.
    const int first = thread_index() / tiling.columns;
    const int step = kThreads / tiling.columns;
    T* output = static_cast<T*>(problem.output) +
                (tile.batch * problem.rows + tile.first_row + first) * problem.columns + column;
    for (int row = first; row < tile.rows; row += step, output += step * problem.columns) {
      // Most pairs do not meet, and they can skip the costly exact division.
      const Overlap<T> overlap(shared.rows[row], box);
      const bool apart = Plain && overlap.intersection == 0 && overlap.union_area > 0;
      *output = apart ? T(0) : iou_value(shared.rows[row], box, kind, T(problem.eps));
    }
  }
};

template <class T>
struct IouOfPairs {
  static constexpr int kThreads = kIouThreads;
  using Shared = NoSharedMemory;
  IouProblem problem;

  TORCHROI_DEVICE void operator()(int64_t block, Shared&) const {
    const int64_t pair = block * kThreads + thread_index();
    if (pair >= problem.batch) return;
    const Box<T> a = read_box<T>(problem.boxes1, pair, problem.kind);
    const Box<T> b = read_box<T>(problem.boxes2, pair, problem.kind);
    static_cast<T*>(problem.output)[pair] = iou_value(a, b, problem.kind, T(problem.eps));
  }
};

// A tile is as wide as the block, or else the least power of two that holds the columns.
inline IouTiling choose_tiling(const IouProblem& problem) {
  // Tuned: results that a thread writes, over which it spreads the cost of reading its box.
  constexpr int kRowsPerThread = 16;
  int columns = 1;
  while (columns < kIouThreads && columns < problem.columns) columns *= 2;
  return {problem, minimum(kIouThreads, kIouThreads / columns * kRowsPerThread), columns};
}

template <class T>
void iou(const IouProblem& problem, Runtime& runtime) {
  if (as_pair_list(problem)) {
    return launch(runtime, IouOfPairs<T>{problem}, ceil_div(problem.batch, kIouThreads));
  }
  const IouTiling tiling = choose_tiling(problem);
  if (problem.kind == IouKind::Plain) {
    launch(runtime, IouForward<T, true>{problem, tiling}, tiling.blocks(problem));
  } else {
    launch(runtime, IouForward<T, false>{problem, tiling}, tiling.blocks(problem));
  }
}

TORCHROI_REGISTER_KERNEL(IouProblem, iou);

}  // namespace
}  // namespace torchroi
