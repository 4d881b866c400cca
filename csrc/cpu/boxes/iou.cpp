// The IoU family and its gradient. docs/cpu-boxes.md defines the terms.
//
// The matrix is cut into tiles, whose boxes stay in the L1 cache, and each thread takes a run of
// them. Within a tile, one row's box meets a vector of columns' boxes at a time. Going back, a tile
// sums gradients for its own rows and columns, and the tiles' sums are added in order afterwards,
// so no two threads write one value.
//
// Paired IoU is a batch of 1 x 1 matrices, which would use one lane. There the batch fills them.
#include "cpu/support/begin_target.h"

#include "cpu/boxes/box_lanes.h"
#include "cpu/support/tasks.h"

namespace torchroi {
namespace {

// For one vector of IoUs. Measured by `python -m benchmarks.box_costs`.
constexpr double kPlainIouCycles = 8;
constexpr double kPenalisedIouCycles = 20;
constexpr double kIouGradientCycles = 50;
// How many times dearer a vector is in a single row, where each box is loaded for one IoU only.
constexpr double kSingleRowFactor = 4;

const Route kPairsInLanes("iou_pairs_in_lanes");

bool puts_pairs_in_lanes(const IouProblem& problem) {
  return problem.rows == 1 && problem.columns == 1 && kPairsInLanes.taken_if(true);
}

// Tile sizes are fixed, so that partial gradients add up alike with any number of threads.
struct IouTiles {
  static constexpr int kRows = 128;
  static constexpr int kColumns = 512;
  int64_t down, across;  // the number of tiles

  struct Tile {
    int64_t batch, down, across;      // which tile
    int64_t first_row, first_column;  // within the batch entry
    int rows, columns;
  };

  explicit IouTiles(const IouProblem& problem)
      : down(ceil_div(problem.rows, kRows)), across(ceil_div(problem.columns, kColumns)) {}

  // Each thread takes one run of tiles, and so of output pages.
  template <class Run>
  void for_each(const IouProblem& problem, Runtime& runtime, int threads, const Run& run) const {
    run_shares(runtime, threads, problem.batch * down * across, [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        const int64_t i = tile / across % down;
        const int64_t j = tile % across;
        run(Tile{tile / across / down, i, j, i * kRows, j * kColumns,
                 int(minimum<int64_t>(kRows, problem.rows - i * kRows)),
                 int(minimum<int64_t>(kColumns, problem.columns - j * kColumns))});
      }
    });
  }
};

template <class T>
struct TileBoxes {
  BoxLanes<T> rows[IouTiles::kRows / kLanes<T>];
  BoxLanes<T> columns[IouTiles::kColumns / kLanes<T>];

  TileBoxes(const IouProblem& problem, const IouTiles::Tile& tile) {
    load_all(problem.boxes1, tile.batch * problem.rows + tile.first_row, tile.rows, problem.kind,
             rows);
    load_all(problem.boxes2, tile.batch * problem.columns + tile.first_column, tile.columns,
             problem.kind, columns);
  }
  TORCHROI_INLINE Box<T> row(int index) const {
    return box_in_lane<T>(rows[index / kLanes<T>], index % kLanes<T>);
  }
  static void load_all(const void* boxes, int64_t first, int count, IouKind kind, BoxLanes<T>* to) {
    for (int i = 0; i < count; i += kLanes<T>) {
      *to++ = load_boxes<T>(boxes, first + i, count - i, kind);
    }
  }
};

template <class T>
int iou_threads(const IouProblem& problem, const Runtime& runtime, double cycles_per_vector) {
  const double per_row = problem.rows == 1 ? double(problem.columns) / kLanes<T> * kSingleRowFactor
                                           : double(ceil_div(problem.columns, kLanes<T>));
  return threads_for(runtime, cycles_per_vector * per_row * problem.batch * problem.rows);
}

// Calls `run(first, count, a, b)` on each vector of pairs. `count` may exceed the lanes.
template <class T, class Run>
void for_each_pair_vector(const IouProblem& problem, Runtime& runtime, int threads,
                          const Run& run) {
  run_shares(runtime, threads, ceil_div(problem.batch, kLanes<T>), [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kLanes<T>; first < end * kLanes<T>; first += kLanes<T>) {
      const int64_t count = problem.batch - first;
      run(first, count, load_boxes<T>(problem.boxes1, first, count, problem.kind),
          load_boxes<T>(problem.boxes2, first, count, problem.kind));
    }
  });
}

// Plain IoU has its own copy of the loop, with no test of the kind in it.
template <class T, bool Plain>
void iou_tile(const IouProblem& problem, const IouTiles::Tile& tile) {
  const TileBoxes<T> boxes(problem, tile);
  const IouKind kind = Plain ? IouKind::Plain : problem.kind;
  const T eps = T(problem.eps);
  const int columns = tile.columns;
  T* output = static_cast<T*>(problem.output) + tile.first_column +
              (tile.batch * problem.rows + tile.first_row) * problem.columns;
  for (int row = 0; row < tile.rows; ++row, output += problem.columns) {
    const BoxLanes<T> a = in_every_lane(boxes.row(row));
    const BoxLanes<T>* b = boxes.columns;
    for (int column = 0; column < columns; column += kLanes<T>) {
      store<T>(output + column, iou_value(a, *b++, kind, eps), columns - column);
    }
  }
}

template <class T>
void iou(const IouProblem& problem, Runtime& runtime) {
  const double cycles = problem.kind == IouKind::Plain ? kPlainIouCycles : kPenalisedIouCycles;
  const int threads = iou_threads<T>(problem, runtime, cycles);
  if (puts_pairs_in_lanes(problem)) {
    return for_each_pair_vector<T>(
        problem, runtime, threads,
        [&](int64_t first, int64_t count, const BoxLanes<T>& a, const BoxLanes<T>& b) {
          store<T>(static_cast<T*>(problem.output) + first,
                   iou_value(a, b, problem.kind, T(problem.eps)), count);
        });
  }
  if (problem.columns > IouTiles::kColumns) {
    fault_in(runtime, threads, problem.output,
             problem.batch * problem.rows * problem.columns * sizeof(T));
  }
  IouTiles(problem).for_each(problem, runtime, threads, [&](const IouTiles::Tile& tile) {
    if (problem.kind == IouKind::Plain) return iou_tile<T, true>(problem, tile);
    iou_tile<T, false>(problem, tile);
  });
}

// The gradients of one argument from each tile along the other, summed in order at the end.
template <class T>
class PartialGradients {
 public:
  PartialGradients(void* total, int64_t boxes, int64_t parts)
      : total_(static_cast<T*>(total)), size_(4 * boxes), parts_(parts) {
    later_.reserve((parts - 1) * size_);
  }
  T* part(int64_t index) const { return index == 0 ? total_ : &later_[(index - 1) * size_]; }
  void sum() const {
    for (int64_t index = 1; index < parts_; ++index) {
      const T* terms = part(index);
      for (int64_t i = 0; i < size_; ++i) total_[i] += terms[i];
    }
  }

 private:
  T* total_;
  int64_t size_, parts_;
  Scratch<T> later_;
};

// A row's upstream gradients, a vector at a time. Spare lanes get 0, and so add nothing to its sum.
template <class T>
struct UpstreamRow {
  const T* grad;
  int64_t stride;
  int columns;

  TORCHROI_INLINE Vec<T> operator[](int vector) const {
    return load<T>(grad + vector * kLanes<T> * stride, columns - vector * kLanes<T>, stride);
  }
};

// See Note [Gradients of tiny boxes]. Out of line, so that the usual loop keeps its registers.
template <class T>
__attribute__((noinline)) BoxLanes<T> add_tiny_row(const IouProblem& problem,
                                                   const TileBoxes<T>& boxes, int row,
                                                   UpstreamRow<T> upstream,
                                                   BoxLanes<T>* by_column) {
  const BoxLanes<T> a = in_every_lane(boxes.row(row));
  BoxLanes<T> by_row{};
  for (int i = 0; i * kLanes<T> < upstream.columns; ++i) {
    const auto [by_a, by_b] =
        iou_gradients(a, boxes.columns[i], problem.kind, T(problem.eps), upstream[i]);
    add_corners(by_row, by_a);
    add_corners(by_column[i], by_b);
  }
  return by_row;
}

template <class T, bool Plain>
void iou_backward_tile(const IouBackwardProblem& backward, const IouTiles::Tile& tile, T* row_grads,
                       T* column_grads) {
  const IouProblem& problem = backward.forward;
  const TileBoxes<T> boxes(problem, tile);
  const IouKind kind = Plain ? IouKind::Plain : problem.kind;
  const T eps = T(problem.eps);
  const int columns = tile.columns;
  const int vectors = int(ceil_div(columns, kLanes<T>));
  const int64_t stride = backward.column_stride;
  BoxLanes<T> by_column[IouTiles::kColumns / kLanes<T>];
  for (int i = 0; i < vectors; ++i) by_column[i] = BoxLanes<T>{};
  for (int row = 0; row < tile.rows; ++row) {
    const T* grad = static_cast<const T*>(backward.grad) + tile.batch * backward.batch_stride +
                    (tile.first_row + row) * backward.row_stride + tile.first_column * stride;
    const UpstreamRow<T> upstream{grad, stride, columns};
    BoxLanes<T> by_row{};
    if (has_no_tiny_side(boxes.row(row))) {
      const BoxLanes<T> a = in_every_lane(boxes.row(row));
      for (int i = 0; i < vectors; ++i) {
        add_iou_gradient(a, boxes.columns[i], kind, eps, upstream[i], by_row, by_column[i]);
      }
      by_row = fold_scaled(a, by_row, kind, splat<Vec<T>>(1));
    } else {
      by_row = add_tiny_row(problem, boxes, row, upstream, by_column);
    }
    constexpr Reduction kSum = Reduction::Sum;
    write_box(row_grads, tile.batch * problem.rows + tile.first_row + row,
              Box<T>{reduce_lanes<kSum>(by_row.x1), reduce_lanes<kSum>(by_row.y1),
                     reduce_lanes<kSum>(by_row.x2), reduce_lanes<kSum>(by_row.y2), 0, 0});
  }
  for (int i = 0; i < vectors; ++i) {
    store_boxes<T>(column_grads, tile.batch * problem.columns + tile.first_column + i * kLanes<T>,
                   columns - i * kLanes<T>, fold_gradient(boxes.columns[i], by_column[i], kind));
  }
}

template <class T>
void iou_backward(const IouBackwardProblem& backward, Runtime& runtime) {
  const IouProblem& problem = backward.forward;
  const int threads = iou_threads<T>(problem, runtime, kIouGradientCycles);
  if (puts_pairs_in_lanes(problem)) {
    return for_each_pair_vector<T>(
        problem, runtime, threads,
        [&](int64_t first, int64_t count, const BoxLanes<T>& a, const BoxLanes<T>& b) {
          const T* grad = static_cast<const T*>(backward.grad) + first * backward.batch_stride;
          const Vec<T> upstream = load<T>(grad, count, backward.batch_stride);
          const auto [by_a, by_b] = iou_gradients(a, b, problem.kind, T(problem.eps), upstream);
          store_boxes<T>(backward.grad1, first, count, by_a);
          store_boxes<T>(backward.grad2, first, count, by_b);
        });
  }
  const IouTiles tiles(problem);
  const PartialGradients<T> rows(backward.grad1, problem.batch * problem.rows, tiles.across);
  const PartialGradients<T> columns(backward.grad2, problem.batch * problem.columns, tiles.down);
  tiles.for_each(problem, runtime, threads, [&](const IouTiles::Tile& tile) {
    const auto run =
        problem.kind == IouKind::Plain ? iou_backward_tile<T, true> : iou_backward_tile<T, false>;
    run(backward, tile, rows.part(tile.across), columns.part(tile.down));
  });
  rows.sum();
  columns.sum();
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(IouProblem, iou);
TORCHROI_REGISTER_KERNEL(IouBackwardProblem, iou_backward);

}  // namespace
}  // namespace torchroi
