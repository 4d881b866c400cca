// Pasting masks.
//
// A task takes one mask, and writes only the pixels that it touches: the op has zeroed the rest.
// Bilinear sampling is separable, so two mask rows are stretched to the box's width once, and every
// image row between them is a blend of those, a vector at a time.
#include "cpu/support/begin_target.h"

#include "cpu/support/storage.h"
#include "cpu/support/tasks.h"
#include "geometry/pasting.h"

namespace torchroi {
namespace {

// Measured by `python -m benchmarks.box_costs`.
constexpr double kPasteCyclesPerMask = 2000;
constexpr double kPasteCyclesPerImagePixel = 1.0 / 16;

// Taps rise with the pixel, so those that touch the mask are consecutive.
template <class T>
TORCHROI_INLINE Span pixels_touching(const PasteAxis<T>& axis) {
  Span pixels = axis.reach;
  while (!pixels.empty() && !axis.touches_mask(axis.tap(pixels.begin))) ++pixels.begin;
  while (!pixels.empty() && !axis.touches_mask(axis.tap(pixels.end - 1))) --pixels.end;
  return pixels;
}

template <class T>
class Paster {
 public:
  template <class S>
  void paste(const PasteProblem& problem, int64_t index, S* plane) {
    constexpr bool kBinary = std::is_same_v<S, Bool>;
    const T threshold = T(problem.threshold);
    const int64_t stride = problem.width;
    const PastedMask<T> mask(problem, index);
    const Span rows = pixels_touching(mask.y);
    const Span columns = pixels_touching(mask.x);
    if (rows.empty() || columns.empty()) return;
    const int width = columns.size();
    MaskTap<T>* taps = taps_.reserve(width);
    for (int x = 0; x < width; ++x) taps[x] = mask.x.tap(columns.begin + x);
    T* upper = stretched_.reserve(2 * int64_t(width));
    T* lower = upper + width;
    const auto stretch = [&](int row, T* target) {
      for (int x = 0; x < width; ++x) target[x] = mask.along_row(row, taps[x]);
    };
    int upper_row = -3;  // Taps start at cell -1, so neither row is stretched yet.
    for (int y = rows.begin; y < rows.end; ++y) {
      const MaskTap<T> tap = mask.y.tap(y);
      if (tap.cell != upper_row) {
        // One cell further down, the lower row becomes the upper.
        std::swap(upper, lower);
        if (tap.cell != upper_row + 1) stretch(tap.cell, upper);
        stretch(tap.cell + 1, lower);
        upper_row = tap.cell;
      }
      S* target = plane + y * stride + columns.begin;
      for (int x = 0; x < width; x += kLanes<T>) {
        const Vec<T> value =
            interpolate(load<T>(upper + x, width - x), load<T>(lower + x, width - x), tap.fraction);
        store<T>(target + x, kBinary ? when(value >= threshold, splat<Vec<T>>(1)) : value,
                 width - x);
      }
    }
  }

 private:
  Scratch<MaskTap<T>> taps_;
  Scratch<T> stretched_;
};

template <class T>
void paste(const PasteProblem& problem, Runtime& runtime) {
  const int64_t pixels = int64_t(problem.height) * problem.width;
  const double cycles_per_mask = kPasteCyclesPerMask + kPasteCyclesPerImagePixel * pixels;
  const int threads = threads_for(runtime, problem.count * cycles_per_mask);
  run_tasks_with<Paster<T>>(runtime, threads, problem.count, [&](int64_t index, Paster<T>& paster) {
    const auto paste_into = [&](auto* output) {
      paster.paste(problem, index, output + index * pixels);
    };
    if (problem.output_dtype == DType::Bool) return paste_into(static_cast<Bool*>(problem.output));
    visit_floats<T>(problem.output, problem.output_dtype, paste_into);
  });
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(PasteProblem, paste);

}  // namespace
}  // namespace torchroi
