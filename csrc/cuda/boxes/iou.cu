// The IoU family and its gradient. A block holds a tile's first boxes in shared memory, and each
// thread one second box in registers.
#include "cuda/support/launch.cuh"
#include "geometry/iou.h"

namespace torchroi {
namespace {

constexpr int kIouThreads = 256;

struct IouTiling {
  int rows, columns;
  int64_t down, across;

  IouTiling(const IouProblem& problem, int rows, int columns)
      : rows(rows),
        columns(columns),
        down(ceil_div(problem.rows, rows)),
        across(ceil_div(problem.columns, columns)) {}

  struct Tile {
    int64_t batch, down, across, first_row, first_column;
    int rows;
  };

  // Finds the block's tile and reads its rows.
  template <class T>
  TORCHROI_DEVICE Tile enter(const IouProblem& problem, int64_t block, Box<T>* row_boxes) const {
    const int64_t i = block / across % down, j = block % across;
    const Tile tile{block / across / down,
                    i,
                    j,
                    i * rows,
                    j * columns,
                    int(minimum<int64_t>(rows, problem.rows - i * rows))};
    if (thread_index() < tile.rows) {
      row_boxes[thread_index()] =
          read_box<T>(problem.boxes1, tile.batch * problem.rows + tile.first_row + thread_index(),
                      problem.kind);
    }
    __syncthreads();
    return tile;
  }
};

template <class T, bool Plain>
struct IouForward {
  static constexpr int kThreads = kIouThreads;
  struct Shared {
    Box<T> rows[kThreads];
  };
  IouProblem problem;
  IouTiling tiling;

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    const IouTiling::Tile tile = tiling.enter(problem, block, shared.rows);
    const int64_t column = tile.first_column + thread_index() % tiling.columns;
    if (column >= problem.columns) return;
    const IouKind kind = Plain ? IouKind::Plain : problem.kind;
    const Box<T> box = read_box<T>(problem.boxes2, tile.batch * problem.columns + column, kind);
    const int first = thread_index() / tiling.columns, step = kThreads / tiling.columns;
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

// With one row and one column the batch is a list of pairs, and each gets a thread.
template <class T, bool Backward>
struct IouPairs {
  static constexpr int kThreads = kIouThreads;
  using Shared = NoSharedMemory;
  IouBackwardProblem backward;

  TORCHROI_DEVICE void operator()(int64_t block, Shared&) const {
    const IouProblem& problem = backward.forward;
    const int64_t pair = block * kThreads + thread_index();
    if (pair >= problem.batch) return;
    const Box<T> a = read_box<T>(problem.boxes1, pair, problem.kind);
    const Box<T> b = read_box<T>(problem.boxes2, pair, problem.kind);
    if constexpr (Backward) {
      Box<T> by_a{}, by_b{};
      const T upstream = static_cast<const T*>(backward.grad)[pair * backward.batch_stride];
      add_iou_gradient(a, b, problem.kind, T(problem.eps), upstream, by_a, by_b);
      write_box(backward.grad1, pair, fold_gradient(a, by_a));
      write_box(backward.grad2, pair, fold_gradient(b, by_b));
    } else {
      static_cast<T*>(problem.output)[pair] = iou_value(a, b, problem.kind, T(problem.eps));
    }
  }
};

template <class T>
void iou(const IouProblem& problem, Runtime& runtime) {
  if (problem.rows == 1 && problem.columns == 1) {
    return launch(runtime, IouPairs<T, false>{{problem, nullptr, 0, 0, 0, nullptr, nullptr}},
                  ceil_div(problem.batch, kIouThreads));
  }
  // Few columns share a block among several rows at a time.
  constexpr int kRowsPerThread = 16;
  int columns = 1;
  while (columns < kIouThreads && columns < problem.columns) columns *= 2;
  const IouTiling tiling(problem, minimum(kIouThreads, kIouThreads / columns * kRowsPerThread),
                         columns);
  const int64_t blocks = problem.batch * tiling.down * tiling.across;
  if (problem.kind == IouKind::Plain)
    return launch(runtime, IouForward<T, true>{problem, tiling}, blocks);
  launch(runtime, IouForward<T, false>{problem, tiling}, blocks);
}

template <class T>
TORCHROI_DEVICE Box<T> warp_sum_corners(const Box<T>& box) {
  return {warp_sum(box.x1), warp_sum(box.y1), warp_sum(box.x2), warp_sum(box.y2), 0, 0};
}

// Each tile writes its own share of the gradients, so that no sum depends on timing.
template <class T>
struct IouBackward {
  static constexpr int kThreads = kIouThreads, kRows = 32;
  struct Shared {
    Box<T> rows[kRows];
    Box<T> by_row[kThreads / kWarp][kRows];
  };
  IouBackwardProblem backward;
  IouTiling tiling;
  T* row_parts;     // [across, batch * rows, 4]
  T* column_parts;  // [down, batch * columns, 4]

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    const IouProblem& problem = backward.forward;
    const IouTiling::Tile tile = tiling.enter(problem, block, shared.rows);
    const int64_t column = tile.first_column + thread_index();
    const bool active = column < problem.columns;
    const int warps =
        int(ceil_div(minimum<int64_t>(kThreads, problem.columns - tile.first_column), kWarp));
    const Box<T> box =
        active ? read_box<T>(problem.boxes2, tile.batch * problem.columns + column, problem.kind)
               : Box<T>{};
    Box<T> by_column{};
    for (int row = 0; row < tile.rows && warp_index() < warps; ++row) {
      Box<T> by_row{};
      if (active) {
        const int64_t offset = tile.batch * backward.batch_stride +
                               (tile.first_row + row) * backward.row_stride +
                               column * backward.column_stride;
        add_iou_gradient(shared.rows[row], box, problem.kind, T(problem.eps),
                         static_cast<const T*>(backward.grad)[offset], by_row, by_column);
        by_row = fold_gradient(shared.rows[row], by_row);
      }
      by_row = warp_sum_corners(by_row);
      if (lane_index() == 0) shared.by_row[warp_index()][row] = by_row;
    }
    if (active) {
      write_box(column_parts, (tile.down * problem.batch + tile.batch) * problem.columns + column,
                fold_gradient(box, by_column));
    }
    __syncthreads();
    if (thread_index() >= tile.rows) return;
    Box<T> total{};
    for (int warp = 0; warp < warps; ++warp)
      add_corners(total, shared.by_row[warp][thread_index()]);
    write_box(
        row_parts,
        (tile.across * problem.batch + tile.batch) * problem.rows + tile.first_row + thread_index(),
        total);
  }
};

// A warp for each box.
template <class T>
struct SumGradientParts {
  static constexpr int kThreads = kIouThreads;
  using Shared = NoSharedMemory;
  T* parts;
  int64_t part_count, boxes;
  void* total;

  SumGradientParts(void* total, int64_t boxes, int64_t part_count, Runtime& runtime)
      : parts(part_count == 1 ? static_cast<T*>(total)
                              : runtime.allocate<T>(4 * boxes * part_count)),
        part_count(part_count),
        boxes(boxes),
        total(total) {}

  void run(Runtime& runtime) const {
    if (part_count > 1) launch(runtime, *this, ceil_div(boxes, kThreads / kWarp));
  }

  TORCHROI_DEVICE void operator()(int64_t block, Shared&) const {
    const int64_t box = block * (kThreads / kWarp) + warp_index();
    if (box >= boxes) return;
    Box<T> sum{};
    for (int64_t part = lane_index(); part < part_count; part += kWarp)
      add_corners(sum, read_box<T>(parts, part * boxes + box));
    sum = warp_sum_corners(sum);
    if (lane_index() == 0) write_box(total, box, sum);
  }
};

template <class T>
void iou_backward(const IouBackwardProblem& backward, Runtime& runtime) {
  const IouProblem& problem = backward.forward;
  if (problem.rows == 1 && problem.columns == 1) {
    return launch(runtime, IouPairs<T, true>{backward}, ceil_div(problem.batch, kIouThreads));
  }
  // Shorter tiles need more partial sums, so they are only for filling the device.
  constexpr int kFewestRows = 4;
  IouTiling tiling(problem, IouBackward<T>::kRows, kIouThreads);
  while (problem.batch * tiling.down * tiling.across < kEnoughBlocks && tiling.rows > kFewestRows)
    tiling = IouTiling(problem, tiling.rows / 2, kIouThreads);
  const SumGradientParts<T> rows(backward.grad1, problem.batch * problem.rows, tiling.across,
                                 runtime);
  const SumGradientParts<T> columns(backward.grad2, problem.batch * problem.columns, tiling.down,
                                    runtime);
  launch(runtime, IouBackward<T>{backward, tiling, rows.parts, columns.parts},
         problem.batch * tiling.down * tiling.across);
  rows.run(runtime);
  columns.run(runtime);
}

TORCHROI_REGISTER_KERNEL(IouProblem, iou);
TORCHROI_REGISTER_KERNEL(IouBackwardProblem, iou_backward);

}  // namespace
}  // namespace torchroi
