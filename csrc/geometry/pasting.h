// Where an image pixel samples the mask that is pasted over it.
#pragma once

#include "geometry/arithmetic.h"
#include "ops/paste/problem.h"

namespace torchroi {
namespace {

// The pixel lies `fraction` of the way from mask cell `cell` to the next. Cells off the mask are 0.
template <class T>
struct MaskTap {
  int cell;
  T fraction;
};

template <class V>
TORCHROI_INLINE V interpolate(const V& first, const V& second, Scalar<V> fraction) {
  return first * (Scalar<V>(1) - fraction) + second * fraction;
}

template <class T>
struct PasteAxis {
  T origin, length;
  int cells, padding;  // `length` spans the cells and, on each side, the padding
  Span reach;          // no pixel outside it touches the mask

  static TORCHROI_INLINE PasteAxis aligned(T low, T high, int cells, int pixels) {
    const T length = high - low;
    if (!(length > 0 && is_finite(length))) return {0, 1, cells, 0, {0, 0}};
    const T fade = length / T(cells) + 1;
    return {low, length, cells, 0, clipped(low - fade, high + fade, pixels)};
  }

  // torchvision pads the mask by a cell, grows the box to match and truncates it to whole pixels.
  static TORCHROI_INLINE PasteAxis legacy(T low, T high, T growth, int cells, int pixels) {
    const T centre = (high + low) * T(0.5);
    const T half = (high - low) * T(0.5) * growth;
    const T first = std::trunc(centre - half);
    const T last = std::trunc(centre + half);
    if (!is_finite(last - first)) return {0, 1, cells, 1, {0, 0}};
    return {first, maximum(last - first + 1, T(1)), cells, 1, clipped(first, last + 1, pixels)};
  }

  static TORCHROI_INLINE Span clipped(T begin, T end, int pixels) {
    return {int(clamp(begin, T(0), T(pixels))), int(clamp(end, T(0), T(pixels)))};
  }

  TORCHROI_INLINE MaskTap<T> tap(int pixel) const {
    const T along = (T(pixel) + T(0.5) - origin) / length;
    const T position = along * T(cells + 2 * padding) - (T(0.5) + T(padding));
    if (!(position > T(-1) && position < T(cells))) return {cells, 0};
    const T cell = std::floor(position);
    return {int(cell), position - cell};
  }

  // Whether any cell of the mask has weight in the tap. Unless one has on both axes, the pixel is
  // left as background: comparing its 0 with a threshold could make it true.
  TORCHROI_INLINE bool touches_mask(MaskTap<T> tap) const { return tap.cell != cells; }
};

template <class T>
struct PastedMask {
  const T* cells;
  PasteAxis<T> y, x;

  TORCHROI_INLINE PastedMask(const PasteProblem& problem, int64_t index) {
    const int rows = problem.mask_height;
    const int columns = problem.mask_width;
    const T* box = static_cast<const T*>(problem.boxes) + 4 * index;
    cells = static_cast<const T*>(problem.masks) + index * rows * columns;
    if (problem.aligned) {
      y = PasteAxis<T>::aligned(box[1], box[3], rows, problem.height);
      x = PasteAxis<T>::aligned(box[0], box[2], columns, problem.width);
    } else {
      const T growth = T((columns + 2.0) / columns);  // torchvision's, on both axes
      y = PasteAxis<T>::legacy(box[1], box[3], growth, rows, problem.height);
      x = PasteAxis<T>::legacy(box[0], box[2], growth, columns, problem.width);
    }
  }

  TORCHROI_INLINE T cell(int row, int column) const {
    const bool inside = Span{0, y.cells}.contains(row) && Span{0, x.cells}.contains(column);
    return inside ? cells[int64_t(row) * x.cells + column] : T(0);
  }

  TORCHROI_INLINE T along_row(int row, MaskTap<T> tap) const {
    return interpolate(cell(row, tap.cell), cell(row, tap.cell + 1), tap.fraction);
  }
};

}  // namespace
}  // namespace torchroi
