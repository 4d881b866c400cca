// The IoU family's gradient. A block takes a tile of the matrix, and a thread one column of it.
// The thread sums its column's gradient in registers. A row's gradient is summed across each warp
// by shuffles, and then across the warps through shared memory.
//
// Several tiles add to each box. They write partial sums, which a second kernel adds in order: with
// atomics, the result would depend on timing.
#include "cuda/boxes/iou_tiles.cuh"

namespace torchroi {
namespace {

template <class T>
TORCHROI_DEVICE Box<T> warp_sum_corners(const Box<T>& box) {
  return {warp_sum(box.x1), warp_sum(box.y1), warp_sum(box.x2), warp_sum(box.y2), 0, 0};
}

template <class T>
struct IouBackward {
  static constexpr int kThreads = kIouThreads;
  static constexpr int kResidentBlocks = sizeof(T) == 4 ? resident_blocks(4, 0) : 0;
  static constexpr int kMostRows = kWarp;
  struct Shared {
    Box<T> rows[kMostRows];
    Box<T> by_row[kThreads / kWarp][kMostRows];
  };
  IouBackwardProblem backward;
  IouTiling tiling;
  T* row_partials;     // [across, batch * rows, 4]
  T* column_partials;  // [down, batch * columns, 4]

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    const IouProblem& problem = backward.forward;
    const IouTile tile = tiling.enter(problem, block, shared.rows);
    const int64_t columns = minimum<int64_t>(kThreads, problem.columns - tile.first_column);
    const int busy_warps = int(ceil_div(columns, kWarp));
    if (warp_index() < busy_warps) walk_column(tile, shared);
    __syncthreads();

    const int row = thread_index();
    if (row >= tile.rows) return;
    Box<T> total{};
    for (int warp = 0; warp < busy_warps; ++warp) add_corners(total, shared.by_row[warp][row]);
    const int64_t first = (tile.across * problem.batch + tile.batch) * problem.rows;
    write_box(row_partials, first + tile.first_row + row, total);
  }

  // Writes the partial sum for the thread's column, and leaves the warp's sums in `by_row`.
  TORCHROI_DEVICE void walk_column(const IouTile& tile, Shared& shared) const {
    const IouProblem& problem = backward.forward;
    const IouKind kind = problem.kind;
    const int64_t column = tile.first_column + thread_index();
    const bool has_column = column < problem.columns;
    const int64_t index = tile.batch * problem.columns + column;
    const Box<T> box = has_column ? read_box<T>(problem.boxes2, index, kind) : Box<T>{};
    const T* grads = static_cast<const T*>(backward.grad) + tile.batch * backward.batch_stride +
                     tile.first_row * backward.row_stride + column * backward.column_stride;

    // `add_pair` adds to the column's gradient, and returns the pair's gradient for the row.
    const auto for_rows = [&](unsigned rows, const auto& add_pair) {
      for (; rows; rows = without_lowest_bit(rows)) {
        const int row = lowest_bit(rows);
        Box<T> by_row{};
        if (has_column) by_row = add_pair(shared.rows[row], grads[row * backward.row_stride]);
        by_row = warp_sum_corners(by_row);
        if (lane_index() == 0) shared.by_row[warp_index()][row] = by_row;
      }
    };
    // Rows with a tiny side need a slower formula. They get their own loop, which keeps its
    // registers out of the usual one.
    const bool has_row = lane_index() < tile.rows;
    const bool usual = has_row && has_no_tiny_side(shared.rows[lane_index()]);
    const unsigned usual_rows = __ballot_sync(kAllLanes, usual);
    const unsigned tiny_rows = __ballot_sync(kAllLanes, has_row && !usual);
    Box<T> by_column{};
    for_rows(usual_rows, [&](const Box<T>& row, T upstream) {
      Box<T> by_row{};
      add_iou_gradient(row, box, kind, T(problem.eps), upstream, by_row, by_column);
      return fold_gradient(row, by_row, kind);
    });
    by_column = fold_gradient(box, by_column, kind);
    for_rows(tiny_rows, [&](const Box<T>& row, T upstream) {
      const PairGradients<T> gradients = iou_gradients(row, box, kind, T(problem.eps), upstream);
      add_corners(by_column, gradients.by_b);
      return gradients.by_a;
    });
    if (has_column) {
      write_box(column_partials, tile.down * problem.batch * problem.columns + index, by_column);
    }
  }
};

// Adds up the partial sums of one side's gradient, with a warp for each box.
template <class T>
struct AddPartials {
  static constexpr int kThreads = kIouThreads;
  using Shared = NoSharedMemory;
  T* partials;  // [partial_count, boxes, 4]; a single one is written straight to `total`
  int64_t partial_count;
  int64_t boxes;
  void* total;

  static AddPartials allocate(void* total, int64_t boxes, int64_t count, Runtime& runtime) {
    T* partials = count == 1 ? static_cast<T*>(total) : runtime.allocate<T>(4 * boxes * count);
    return {partials, count, boxes, total};
  }

  void run(Runtime& runtime) const {
    if (partial_count > 1) launch(runtime, *this, ceil_div(boxes, kThreads / kWarp));
  }

  TORCHROI_DEVICE void operator()(int64_t block, Shared&) const {
    const int64_t box = block * (kThreads / kWarp) + warp_index();
    if (box >= boxes) return;
    Box<T> sum{};
    for (int64_t partial = lane_index(); partial < partial_count; partial += kWarp) {
      add_corners(sum, read_box<T>(partials, partial * boxes + box));
    }
    sum = warp_sum_corners(sum);
    if (lane_index() == 0) write_box(total, box, sum);
  }
};

template <class T>
struct IouBackwardOfPairs {
  static constexpr int kThreads = kIouThreads;
  using Shared = NoSharedMemory;
  IouBackwardProblem backward;

  TORCHROI_DEVICE void operator()(int64_t block, Shared&) const {
    const IouProblem& problem = backward.forward;
    const int64_t pair = block * kThreads + thread_index();
    if (pair >= problem.batch) return;
    const Box<T> a = read_box<T>(problem.boxes1, pair, problem.kind);
    const Box<T> b = read_box<T>(problem.boxes2, pair, problem.kind);
    const T upstream = static_cast<const T*>(backward.grad)[pair * backward.batch_stride];
    const PairGradients<T> gradients = iou_gradients(a, b, problem.kind, T(problem.eps), upstream);
    write_box(backward.grad1, pair, gradients.by_a);
    write_box(backward.grad2, pair, gradients.by_b);
  }
};

// Shorter tiles need more partial sums, so they are only for filling the device.
const Route kShortTiles("cuda_iou_backward_short_tiles");

inline IouTiling choose_backward_tiling(const IouProblem& problem, int most_rows) {
  // Tuned: rows in the shortest tile.
  constexpr int kFewestRows = 4;
  IouTiling tiling(problem, most_rows, kIouThreads);
  while (tiling.rows > kFewestRows &&
         kShortTiles.taken_if(tiling.blocks(problem) < kEnoughBlocks)) {
    tiling = IouTiling(problem, tiling.rows / 2, kIouThreads);
  }
  return tiling;
}

template <class T>
void iou_backward(const IouBackwardProblem& backward, Runtime& runtime) {
  const IouProblem& problem = backward.forward;
  if (as_pair_list(problem)) {
    return launch(runtime, IouBackwardOfPairs<T>{backward}, ceil_div(problem.batch, kIouThreads));
  }
  const IouTiling tiling = choose_backward_tiling(problem, IouBackward<T>::kMostRows);
  const auto rows = AddPartials<T>::allocate(backward.grad1, problem.batch * problem.rows,
                                             tiling.across, runtime);
  const auto columns = AddPartials<T>::allocate(backward.grad2, problem.batch * problem.columns,
                                                tiling.down, runtime);
  launch(runtime, IouBackward<T>{backward, tiling, rows.partials, columns.partials},
         tiling.blocks(problem));
  rows.run(runtime);
  columns.run(runtime);
}

TORCHROI_REGISTER_KERNEL(IouBackwardProblem, iou_backward);

}  // namespace
}  // namespace torchroi
