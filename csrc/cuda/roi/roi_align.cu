// RoIAlign forward.
#include "cuda/roi/roi_tiles.cuh"

namespace torchroi {
namespace {

template <class T, int Width>
struct AlignRule {
  using Problem = RoiAlignProblem;
  using Axis = SampledAxis<T>;
  static constexpr int kWidth = Width;
  struct Cell {
    Pack<T, Width> values;
  };

  static TORCHROI_DEVICE Cell start(int) { return {}; }

  template <class S>
  static TORCHROI_DEVICE void add(Cell& cell, T weight, const Pack<S, Width>& values, int) {
    add_scaled(cell.values, weight, values);
  }

  static TORCHROI_DEVICE Cell start_bin(bool finite, bool) {
    return {repeated<Width>(finite ? T(0) : T(NAN))};
  }

  static TORCHROI_DEVICE void merge(Cell& cell, T weight, const Cell& other) {
    add_scaled(cell.values, weight, other.values);
  }

  static TORCHROI_DEVICE void write_more(const Problem&, const Cell&, int64_t, int64_t) {}

  static TORCHROI_INLINE T* dots(const Problem& problem) { return static_cast<T*>(problem.dots); }
};

template <class T>
void roi_align(const RoiAlignProblem& problem, Runtime& runtime) {
  pool_tiles<T, AlignRule>(problem, runtime);
}

TORCHROI_REGISTER_KERNEL(RoiAlignProblem, roi_align);

}  // namespace
}  // namespace torchroi
