// Pasting masks. The op has cleared the output, so only the pixels under each box are written.
//
// A block takes 16 rows of one mask's image, and leaves at once if the box misses them. It works
// out where those rows sample the mask, in shared memory. A thread does the same for one column and
// walks down it, so that a warp writes neighbouring pixels.
#include "cuda/support/storage.cuh"
#include "geometry/pasting.h"

namespace torchroi {
namespace {

template <class T>
struct Paste {
  static constexpr int kThreads = 128;
  static constexpr int kRows = 16;
  struct Shared {
    MaskTap<T> rows[kRows];
  };
  PasteProblem problem;

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int64_t blocks_per_mask = ceil_div(problem.height, kRows);
    const int64_t index = block / blocks_per_mask;
    const int top = int(block % blocks_per_mask) * kRows;
    const PastedMask<T> mask(problem, index);
    const Span rows = mask.y.reach.within({top, top + kRows});
    if (rows.empty()) return;
    if (thread_index() < kRows) shared.rows[thread_index()] = mask.y.tap(top + thread_index());
    __syncthreads();
    const auto paste_to = [&](auto* output) { write(mask, index, rows, top, shared, output); };
    if (problem.output_dtype == DType::Bool) return paste_to(static_cast<Bool*>(problem.output));
    visit_floats<T>(problem.output, problem.output_dtype, paste_to);
  }

  template <class S>
  TORCHROI_DEVICE void write(const PastedMask<T>& mask, int64_t index, Span rows, int top,
                             const Shared& shared, S* output) const {
    for (int x = mask.x.reach.begin + thread_index(); x < mask.x.reach.end; x += kThreads) {
      const MaskTap<T> across = mask.x.tap(x);
      if (!mask.x.touches_mask(across)) continue;
      for (int y = rows.begin; y < rows.end; ++y) {
        const MaskTap<T> down = shared.rows[y - top];
        const T value = interpolate(mask.along_row(down.cell, across),
                                    mask.along_row(down.cell + 1, across), down.fraction);
        S* target = output + (index * problem.height + y) * problem.width + x;
        if constexpr (std::is_same_v<S, Bool>) {
          *target = Bool(mask.y.touches_mask(down) && value >= T(problem.threshold));
        } else {
          store(target, value);
        }
      }
    }
  }
};

template <class T>
void paste(const PasteProblem& problem, Runtime& runtime) {
  launch(runtime, Paste<T>{problem}, problem.count * ceil_div(problem.height, Paste<T>::kRows));
}

TORCHROI_REGISTER_KERNEL(PasteProblem, paste);

}  // namespace
}  // namespace torchroi
