// Pasting masks. Only the boxes are written.
#include "cuda/support/storage.cuh"
#include "geometry/pasting.h"

namespace torchroi {
namespace {

// A block takes a band of one mask's rows, and a thread walks down a column of it.
template <class T>
struct Paste {
  static constexpr int kThreads = 128, kRows = 16;
  struct Shared {
    MaskTap<T> rows[kRows];
  };
  PasteProblem problem;

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int64_t bands = ceil_div(problem.height, kRows), index = block / bands;
    const int top = int(block % bands) * kRows;
    const PastedMask<T> mask(problem, index);
    const Span rows = mask.y.reach.within({top, top + kRows}), columns = mask.x.reach;
    if (rows.empty()) return;
    if (thread_index() < kRows) shared.rows[thread_index()] = mask.y.tap(top + thread_index());
    __syncthreads();
    visit_storage<T>(problem.output, problem.output_dtype, [&](auto* output) {
      const bool binary = sizeof(*output) == 1;
      for (int x = columns.begin + thread_index(); x < columns.end; x += kThreads) {
        const MaskTap<T> across = mask.x.tap(x);
        for (int y = rows.begin; y < rows.end; ++y) {
          const MaskTap<T> down = shared.rows[y - top];
          const T value = interpolate(mask.along_row(down.cell, across),
                                      mask.along_row(down.cell + 1, across), down.fraction);
          store(output + (index * problem.height + y) * problem.width + x,
                binary ? T(value >= T(problem.threshold)) : value);
        }
      }
    });
  }
};

template <class T>
void paste(const PasteProblem& problem, Runtime& runtime) {
  launch(runtime, Paste<T>{problem}, problem.count * ceil_div(problem.height, Paste<T>::kRows));
}

TORCHROI_REGISTER_KERNEL(PasteProblem, paste);

}  // namespace
}  // namespace torchroi
