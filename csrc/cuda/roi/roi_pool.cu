// RoIPool forward: cells and bins are maxima. A block takes a tile of one RoI's bins, and a thread
// a pack of channels of one cell and then of one bin; roi_tiles.cuh says how and why.
#include "cuda/roi/roi_tiles.cuh"

namespace torchroi {
namespace {

template <class T, int Width>
struct MaxRule {
  using Problem = RoiPoolProblem;
  using Axis = BinnedAxis;
  static constexpr int kWidth = Width;
  static constexpr bool kPoolsMasks = false;
  struct Cell {
    Pack<T, Width> values;
  };

  static TORCHROI_DEVICE Cell start_cell(int) { return {repeated<Width>(T(-INFINITY))}; }

  template <class S>
  static TORCHROI_DEVICE void add_pixel(Cell& cell, T, const Pack<S, Width>& values, int) {
#pragma unroll
    for (int c = 0; c < Width; ++c) {
      const T value = decode<T>(values[c]);
      cell.values[c] = choose(beats(value, cell.values[c]), value, cell.values[c]);
    }
  }

  static TORCHROI_DEVICE Cell start_bin(bool finite, bool empty) {
    return {repeated<Width>(!finite ? T(NAN) : empty ? T(0) : T(-INFINITY))};
  }

  static TORCHROI_DEVICE void add_cell(Cell& bin, T weight, const Cell& cell) {
    add_pixel(bin, weight, cell.values, 0);
  }

  static TORCHROI_DEVICE void write_argmax(const Problem&, const Cell&, int64_t, int64_t) {}

  static TORCHROI_INLINE T* dots(const Problem&) { return nullptr; }
};

// Also finds each maximum's pixel, for the gradient.
template <class T, int Width>
struct ArgmaxRule : MaxRule<T, Width> {
  using Values = MaxRule<T, Width>;
  struct Cell {
    Pack<T, Width> values;
    Pack<unsigned, Width> pixels;  // unsigned, so that -1 for none loses every tie
  };

  static TORCHROI_DEVICE Cell start_cell(int pixel) {
    return {Values::start_cell(pixel).values, repeated<Width>(unsigned(pixel))};
  }

  template <class S>
  static TORCHROI_DEVICE void add_pixel(Cell& cell, T, const Pack<S, Width>& values, int pixel) {
#pragma unroll
    for (int c = 0; c < Width; ++c) {
      const T value = decode<T>(values[c]);
      if (beats(value, cell.values[c])) {
        cell.values[c] = value;
        cell.pixels[c] = pixel;
      }
    }
  }

  static TORCHROI_DEVICE Cell start_bin(bool finite, bool empty) {
    return {Values::start_bin(finite, empty).values, repeated<Width>(~0u)};
  }

  // Cells come column by column, which is not the order of their pixels.
  static TORCHROI_DEVICE void add_cell(Cell& bin, T, const Cell& cell) {
#pragma unroll
    for (int c = 0; c < Width; ++c) {
      if (beats_at(cell.values[c], cell.pixels[c], bin.values[c], bin.pixels[c])) {
        bin.values[c] = cell.values[c];
        bin.pixels[c] = cell.pixels[c];
      }
    }
  }

  static TORCHROI_DEVICE void write_argmax(const RoiPoolProblem& problem, const Cell& bin,
                                           int64_t offset, int64_t stride) {
#pragma unroll
    for (int c = 0; c < Width; ++c) problem.argmax[offset + c * stride] = int32_t(bin.pixels[c]);
  }
};

template <class T>
void roi_pool(const RoiPoolProblem& problem, Runtime& runtime) {
  if (problem.argmax) return pool_tiles<T, ArgmaxRule>(problem, runtime);
  pool_tiles<T, MaxRule>(problem, runtime);
}

TORCHROI_REGISTER_KERNEL(RoiPoolProblem, roi_pool);

}  // namespace
}  // namespace torchroi
