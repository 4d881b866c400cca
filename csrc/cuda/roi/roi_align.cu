// RoIAlign forward: cells and bins are weighted sums. A block takes a tile of one RoI's bins, and a
// thread a pack of channels of one cell and then of one bin; roi_tiles.cuh says how and why.
#include "cuda/roi/roi_tiles.cuh"

namespace torchroi {
namespace {

template <class T, int Width>
struct AlignRule {
  using Problem = RoiAlignProblem;
  using Axis = SampledAxis<T>;
  static constexpr int kWidth = Width;
  static constexpr bool kPoolsMasks = true;
  struct Cell {
    Pack<T, Width> values;
  };

  static TORCHROI_DEVICE Cell start_cell(int) { return {}; }

  template <class S>
  static TORCHROI_DEVICE void add_pixel(Cell& cell, T weight, const Pack<S, Width>& values, int) {
    add_scaled(cell.values, weight, values);
  }

  static TORCHROI_DEVICE Cell start_bin(bool finite, bool) {
    return {repeated<Width>(finite ? T(0) : T(NAN))};
  }

  static TORCHROI_DEVICE void add_cell(Cell& bin, T weight, const Cell& cell) {
    add_scaled(bin.values, weight, cell.values);
  }

  static TORCHROI_DEVICE void cap(Cell& bin, T ceiling) {
#pragma unroll
    for (int c = 0; c < Width; ++c) bin.values[c] = capped(bin.values[c], ceiling);
  }

  static TORCHROI_DEVICE void write_argmax(const Problem&, const Cell&, int64_t, int64_t) {}

  static TORCHROI_INLINE T* dots(const Problem& problem) { return static_cast<T*>(problem.dots); }
};

template <class T>
void roi_align(const RoiAlignProblem& problem, Runtime& runtime) {
  pool_tiles<T, AlignRule>(problem, runtime);
}

TORCHROI_REGISTER_KERNEL(RoiAlignProblem, roi_align);

}  // namespace
}  // namespace torchroi
