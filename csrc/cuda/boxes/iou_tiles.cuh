// How the IoU kernels divide a matrix of pairs: a block takes a tile of it, and keeps the boxes of
// the tile's rows in shared memory, where every thread can read them.
#pragma once

#include "cuda/support/launch.cuh"
#include "geometry/iou.h"

namespace torchroi {
namespace {

constexpr int kIouThreads = 256;

// With one row and one column, the batch is a list of pairs. Each gets a thread instead of a tile.
const Route kPairList("cuda_iou_pair_list");

inline bool as_pair_list(const IouProblem& problem) {
  return problem.rows == 1 && problem.columns == 1 && kPairList.taken_if(true);
}

struct IouTile {
  int64_t batch;
  int64_t down, across;  // its place among the tiles
  int64_t first_row, first_column;
  int rows;
};

struct IouTiling {
  int rows, columns;     // of a tile
  int64_t down, across;  // tiles in a matrix

  IouTiling(const IouProblem& problem, int rows, int columns)
      : rows(rows),
        columns(columns),
        down(ceil_div(problem.rows, rows)),
        across(ceil_div(problem.columns, columns)) {}

  int64_t blocks(const IouProblem& problem) const { return problem.batch * down * across; }

  // Finds the block's tile and reads the boxes of its rows. The whole block calls this.
  template <class T>
  TORCHROI_DEVICE IouTile enter(const IouProblem& problem, int64_t block, Box<T>* row_boxes) const {
    IouTile tile;
    tile.down = block / across % down;
    tile.across = block % across;
    tile.batch = block / across / down;
    tile.first_row = tile.down * rows;
    tile.first_column = tile.across * columns;
    tile.rows = int(minimum<int64_t>(rows, problem.rows - tile.first_row));
    if (thread_index() < tile.rows) {
      const int64_t index = tile.batch * problem.rows + tile.first_row + thread_index();
      row_boxes[thread_index()] = read_box<T>(problem.boxes1, index, problem.kind);
    }
    __syncthreads();
    return tile;
  }
};

}  // namespace
}  // namespace torchroi
