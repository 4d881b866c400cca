// RoIPool forward.
#include "cuda/roi/roi_tiles.cuh"

namespace torchroi {
namespace {

template <class T, int Width>
struct MaxRule {
  using Problem = RoiPoolProblem;
  using Axis = BinnedAxis;
  static constexpr int kWidth = Width;
  struct Cell {
    Pack<T, Width> values;
  };

  static TORCHROI_DEVICE Cell start(int) { return {repeated<Width>(T(-INFINITY))}; }

  template <class S>
  static TORCHROI_DEVICE void add(Cell& cell, T, const Pack<S, Width>& values, int) {
#pragma unroll
    for (int c = 0; c < Width; ++c) {
      const T value = decode<T>(values[c]);
      cell.values[c] = choose(beats(value, cell.values[c]), value, cell.values[c]);
    }
  }

  static TORCHROI_DEVICE Cell start_bin(bool finite, bool empty) {
    return {repeated<Width>(!finite ? T(NAN) : empty ? T(0) : T(-INFINITY))};
  }

  static TORCHROI_DEVICE void merge(Cell& cell, T weight, const Cell& other) {
    add(cell, weight, other.values, 0);
  }

  static TORCHROI_DEVICE void write_more(const Problem&, const Cell&, int64_t, int64_t) {}

  static TORCHROI_INLINE T* dots(const Problem&) { return nullptr; }
};

template <class T, int Width>
struct ArgmaxRule : MaxRule<T, Width> {
  using Values = MaxRule<T, Width>;
  struct Cell {
    Pack<T, Width> values;
    Pack<unsigned, Width> pixels;  // unsigned, so that -1 for none loses every tie
  };

  static TORCHROI_DEVICE Cell start(int pixel) {
    return {Values::start(pixel).values, repeated<Width>(unsigned(pixel))};
  }

  template <class S>
  static TORCHROI_DEVICE void add(Cell& cell, T, const Pack<S, Width>& values, int pixel) {
#pragma unroll
    for (int c = 0; c < Width; ++c) {
      const T value = decode<T>(values[c]);
      if (beats(value, cell.values[c])) cell.values[c] = value, cell.pixels[c] = pixel;
    }
  }

  static TORCHROI_DEVICE Cell start_bin(bool finite, bool empty) {
    return {Values::start_bin(finite, empty).values, repeated<Width>(~0u)};
  }

  // Columns are not in the order of pixels, so ties compare those.
  static TORCHROI_DEVICE void merge(Cell& cell, T, const Cell& other) {
#pragma unroll
    for (int c = 0; c < Width; ++c) {
      const bool wins = other.pixels[c] < cell.pixels[c] ? !beats(cell.values[c], other.values[c])
                                                         : beats(other.values[c], cell.values[c]);
      if (wins) cell.values[c] = other.values[c], cell.pixels[c] = other.pixels[c];
    }
  }

  static TORCHROI_DEVICE void write_more(const RoiPoolProblem& problem, const Cell& cell,
                                         int64_t offset, int64_t stride) {
#pragma unroll
    for (int c = 0; c < Width; ++c) problem.argmax[offset + c * stride] = int32_t(cell.pixels[c]);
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
