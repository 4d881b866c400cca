// Moving between a strided matrix and vectors that each hold one of its columns. With channels as
// the rows, this is how every layout reaches the pooling loops, which have channels in their lanes.
#pragma once

#include "cpu/support/storage.h"

namespace torchroi {
namespace {

struct Matrix {
  void* data;
  DType dtype;
  int64_t rows, columns, row_stride, column_stride;
  bool streamed = false;  // written past the cache; see `stream_bytes`
};

// Whether a matrix must be transposed in tiles. If not, it can move a column at a time.
TORCHROI_INLINE bool lies_in_rows(const Matrix& matrix) {
  return matrix.column_stride == 1 && matrix.row_stride != 1 && matrix.rows > 1;
}

constexpr int kPrefetchBytes = 4 * kCacheLine;

// These three move up to a vector's worth of such a matrix's rows.
template <class T, class S>
void load_lane_rows(const S* source, int rows, const Matrix& matrix, Vec<T>* target, int step) {
  const int64_t columns = matrix.columns;
  const int64_t row_stride = matrix.row_stride;
  Vec<T> tile[kLanes<T>];
  if (rows == kLanes<T> && columns >= kLanes<T>) {
    // The last tile overlaps the one before, which is cheaper than a partial one.
    for (int64_t next = 0; next < columns; next += kLanes<T>) {
      const int64_t column = minimum(next, columns - kLanes<T>);
      const S* from = source + column;
      TORCHROI_UNROLL
      for (int row = 0; row < kLanes<T>; ++row, from += row_stride) {
        tile[row] = load<T>(from);
        // Sixteen short streams are more than the hardware prefetcher follows.
        __builtin_prefetch(reinterpret_cast<const char*>(from) + kPrefetchBytes);
      }
      transpose<T>(tile);
      Vec<T>* to = target + column * step;
      TORCHROI_UNROLL
      for (int i = 0; i < kLanes<T>; ++i, to += step) *to = tile[i];
    }
    return;
  }
  for (int64_t column = 0; column < columns; column += kLanes<T>) {
    const int64_t count = columns - column;
    TORCHROI_UNROLL
    for (int row = 0; row < kLanes<T>; ++row) {
      tile[row] = row < rows ? load<T>(source + row * row_stride + column, count) : Vec<T>{};
    }
    transpose<T>(tile);
    TORCHROI_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
      if (i < count) target[(column + i) * step] = tile[i];
    }
  }
}

template <class T, class S>
void store_lane_rows(const Vec<T>* source, int step, int rows, const Matrix& matrix, S* target) {
  const int64_t columns = matrix.columns;
  const int64_t row_stride = matrix.row_stride;
  Vec<T> tile[kLanes<T>];
  if (rows == kLanes<T> && columns >= kLanes<T>) {
    for (int64_t next = 0; next < columns; next += kLanes<T>) {
      const int64_t column = minimum(next, columns - kLanes<T>);
      const Vec<T>* from = source + column * step;
      TORCHROI_UNROLL
      for (int i = 0; i < kLanes<T>; ++i, from += step) tile[i] = *from;
      transpose<T>(tile);
      S* to = target + column;
      TORCHROI_UNROLL
      for (int row = 0; row < kLanes<T>; ++row, to += row_stride) {
        store<T>(to, tile[row]);
      }
    }
    return;
  }
  for (int64_t column = 0; column < columns; column += kLanes<T>) {
    const int64_t count = columns - column;
    TORCHROI_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
      tile[i] = i < count ? source[(column + i) * step] : Vec<T>{};
    }
    transpose<T>(tile);
    TORCHROI_UNROLL
    for (int row = 0; row < kLanes<T>; ++row) {
      if (row < rows) store<T>(target + row * row_stride + column, tile[row], count);
    }
  }
}

// Transposes into a buffer first, because streaming needs whole cache lines in order.
template <class T, class S>
void stream_lane_rows(const Vec<T>* source, int step, int rows, const Matrix& matrix, S* target) {
  constexpr int64_t kChunk = 256;  // columns
  S buffer[kLanes<T> * kChunk];
  for (int64_t first = 0; first < matrix.columns; first += kChunk) {
    const int64_t count = minimum(kChunk, matrix.columns - first);
    store_lane_rows<T>(source + first * step, step, rows,
                       {buffer, matrix.dtype, rows, count, count, 1}, buffer);
    if (count == matrix.row_stride) return stream_bytes(target, buffer, rows * count * sizeof(S));
    for (int row = 0; row < rows; ++row) {
      stream_bytes(target + row * matrix.row_stride + first, buffer + row * count,
                   count * sizeof(S));
    }
  }
}

template <class T>
TORCHROI_INLINE int vectors_for(int64_t lanes) {
  return int(ceil_div(lanes, kLanes<T>));
}

// Column c becomes the `vectors_for(rows)` vectors from target[c * vectors_for(rows)].
template <class T>
void load_columns(const Matrix matrix, Vec<T>* target) {
  const int step = vectors_for<T>(matrix.rows);
  const int64_t row_stride = matrix.rows == 1 ? 1 : matrix.row_stride;
  visit_storage<T>(matrix.data, matrix.dtype, [&](const auto* source) {
    if (lies_in_rows(matrix)) {
      for (int row = 0; row < matrix.rows; row += kLanes<T>) {
        load_lane_rows<T>(source + row * row_stride, minimum<int64_t>(kLanes<T>, matrix.rows - row),
                          matrix, target++, step);
      }
      return;
    }
    for (int64_t column = 0; column < matrix.columns; ++column, source += matrix.column_stride) {
      for (int row = 0; row < matrix.rows; row += kLanes<T>) {
        *target++ = load<T>(source + row * row_stride, matrix.rows - row, row_stride);
      }
    }
  });
}

// One of the target's strides is 1, as it is in every tensor that the ops allocate.
template <class T>
void store_columns(const Vec<T>* source, const Matrix matrix) {
  const int step = vectors_for<T>(matrix.rows);
  const auto store_all = [&](auto* target) {
    if (lies_in_rows(matrix)) {
      for (int row = 0; row < matrix.rows; row += kLanes<T>) {
        const int rows = minimum<int64_t>(kLanes<T>, matrix.rows - row);
        auto* first = target + row * matrix.row_stride;
        if (matrix.streamed) {
          stream_lane_rows<T>(source++, step, rows, matrix, first);
        } else {
          store_lane_rows<T>(source++, step, rows, matrix, first);
        }
      }
      return;
    }
    const int64_t misalignment =
        uintptr_t(target) | (matrix.rows | matrix.column_stride) * sizeof(T);
    const bool streamed =
        matrix.streamed && matrix.dtype == kDType<T> && misalignment % kCacheLine == 0;
    for (int64_t column = 0; column < matrix.columns; ++column, target += matrix.column_stride) {
      for (int row = 0; row < matrix.rows; row += kLanes<T>, ++source) {
        if (streamed) {
          stream_vector(target + row, source);
        } else {
          store<T>(target + row, *source, matrix.rows - row);
        }
      }
    }
  };
  if (matrix.dtype == DType::Int32) return store_all(static_cast<int32_t*>(matrix.data));
  visit_floats<T>(matrix.data, matrix.dtype, store_all);
}

// Fetches a small, dense matrix in steps, so that the wait for memory overlaps other work.
class Prefetcher {
 public:
  Prefetcher(const Matrix& matrix, int64_t steps) : next_(static_cast<const char*>(matrix.data)) {
    constexpr int64_t kMostBytes = 32 << 10;  // about an L1 cache
    const int64_t bytes = matrix.rows * matrix.columns * element_bytes(matrix.dtype);
    const bool dense = matrix.column_stride == 1 && matrix.row_stride == matrix.columns;
    lines_per_step_ = dense && bytes <= kMostBytes ? int(bytes / kCacheLine / (steps + 1) + 1) : 0;
  }
  TORCHROI_INLINE void step() {
    for (int i = 0; i < lines_per_step_; ++i, next_ += kCacheLine) __builtin_prefetch(next_, 0, 2);
  }

 private:
  const char* next_;
  int lines_per_step_;
};

inline void fill_zeros(const Matrix& matrix) {
  const bool by_rows = matrix.column_stride == 1;
  const int64_t runs = by_rows ? matrix.rows : matrix.columns;
  const int64_t length = by_rows ? matrix.columns : matrix.rows;
  const int64_t stride = by_rows ? matrix.row_stride : matrix.column_stride;
  const int64_t bytes = length * element_bytes(matrix.dtype);
  if (stride == length) return void(memset(matrix.data, 0, runs * bytes));
  for (int64_t run = 0; run < runs; ++run) {
    memset(advance(matrix.data, matrix.dtype, run * stride), 0, bytes);
  }
}

}  // namespace
}  // namespace torchroi
