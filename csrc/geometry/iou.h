// IoU, its three penalised variants, and their gradient. See Note [One formula for every value
// type]. The build turns off FMA contraction, so these round alike everywhere.
#pragma once

#include "geometry/arithmetic.h"
#include "ops/iou/problem.h"

namespace torchroi {
namespace {

// Also holds a gradient: the derivatives by each field, until `fold_gradient` leaves the corners'.
template <class V>
struct Box {
  V x1, y1, x2, y2;
  V area;   // NaN if any corner is, which is how NaN reaches every result
  V angle;  // of the aspect ratio; set for CIoU only
};

template <class V>
TORCHROI_INLINE Box<V> make_box(const V& x1, const V& y1, const V& x2, const V& y2,
                                IouKind kind = IouKind::Plain) {
  const V width = x2 - x1;
  const V height = y2 - y1;
  const V angle = kind == IouKind::Complete ? ratio_angle(width, height) : V{};
  return {x1, y1, x2, y2, width * height, angle};
}

template <class T>
TORCHROI_INLINE Box<T> read_box(const void* boxes, int64_t index, IouKind kind = IouKind::Plain) {
  const T* corners = static_cast<const T*>(boxes) + 4 * index;
  return make_box(corners[0], corners[1], corners[2], corners[3], kind);
}

template <class T>
TORCHROI_INLINE void write_box(void* boxes, int64_t index, const Box<T>& box) {
  T* corners = static_cast<T*>(boxes) + 4 * index;
  corners[0] = box.x1;
  corners[1] = box.y1;
  corners[2] = box.x2;
  corners[3] = box.y2;
}

template <class V>
TORCHROI_INLINE void add_corners(Box<V>& sum, const Box<V>& term) {
  sum.x1 = sum.x1 + term.x1;
  sum.y1 = sum.y1 + term.y1;
  sum.x2 = sum.x2 + term.x2;
  sum.y2 = sum.y2 + term.y2;
}

template <class V>
struct Extent {
  V width, height;

  TORCHROI_INLINE Extent(const V& dx, const V& dy)
      : width(maximum(dx, V{})), height(maximum(dy, V{})) {}
  TORCHROI_INLINE V area() const { return width * height; }
  TORCHROI_INLINE V squared_diagonal() const { return width * width + height * height; }
};

template <class V>
struct Overlap {
  Extent<V> common;
  V intersection, union_area;

  TORCHROI_INLINE Overlap(const Box<V>& a, const Box<V>& b)
      : common(minimum(a.x2, b.x2) - maximum(a.x1, b.x1),
               minimum(a.y2, b.y2) - maximum(a.y1, b.y1)),
        intersection(common.area()),
        union_area(a.area + b.area - intersection) {}
  // The union is positive wherever the intersection is, so this changes only 0 / 0 and -0.
  TORCHROI_INLINE V divisor() const { return choose(union_area <= V{}, splat<V>(1), union_area); }
  TORCHROI_INLINE V iou() const { return intersection / divisor(); }
};

template <class V>
TORCHROI_INLINE V plain_iou(const Box<V>& a, const Box<V>& b) {
  return Overlap<V>(a, b).iou();
}

// For scalars: 0 in place of NaN, and no division for the many pairs that do not meet.
template <class T>
TORCHROI_INLINE T iou_or_zero(const Box<T>& a, const Box<T>& b) {
  const Overlap<T> overlap(a, b);
  if (!(overlap.intersection > 0)) return 0;
  const T iou = overlap.iou();
  return iou > 0 ? iou : 0;
}

template <class V>
TORCHROI_INLINE Extent<V> enclosure(const Box<V>& a, const Box<V>& b) {
  return {maximum(a.x2, b.x2) - minimum(a.x1, b.x1), maximum(a.y2, b.y2) - minimum(a.y1, b.y1)};
}

template <class V>
struct CentreOffset {
  V x, y;

  TORCHROI_INLINE CentreOffset(const Box<V>& a, const Box<V>& b)
      : x(((a.x1 + a.x2) - (b.x1 + b.x2)) * Scalar<V>(0.5)),
        y(((a.y1 + a.y2) - (b.y1 + b.y2)) * Scalar<V>(0.5)) {}
  TORCHROI_INLINE V squared() const { return x * x + y * y; }
};

// CIoU's aspect penalty is `weight * mismatch`.
template <class V>
struct Aspect {
  V slope, mismatch, weight;

  TORCHROI_INLINE Aspect(const Box<V>& a, const Box<V>& b, const V& iou, Scalar<V> eps)
      : slope((a.angle - b.angle) * Scalar<V>(8 / (kPi * kPi))),
        mismatch(slope * (a.angle - b.angle) * Scalar<V>(0.5)),
        weight(held_constant(ratio_or_zero(mismatch, Scalar<V>(1) - iou + mismatch + eps))) {}
};

template <class V>
TORCHROI_INLINE V iou_value(const Box<V>& a, const Box<V>& b, IouKind kind, Scalar<V> eps) {
  const Overlap<V> overlap(a, b);
  const V iou = overlap.iou();
  if (kind == IouKind::Plain) return iou;
  const Extent<V> hull = enclosure(a, b);
  if (kind == IouKind::Generalized) {
    return iou - ratio_or_zero(hull.area() - overlap.union_area, hull.area());
  }
  const V diou =
      iou - ratio_or_zero(CentreOffset<V>(a, b).squared(), hull.squared_diagonal() + eps);
  if (kind == IouKind::Distance) return diou;
  const Aspect<V> aspect(a, b, iou, eps);
  return diou - aspect.weight * aspect.mismatch;
}

// Adds `to_lower` to the gradient of the lower of two edges and `to_higher` to the other's. Tied
// edges share both.
template <class V>
TORCHROI_INLINE void credit_edges(const V& a, const V& b, const V& to_lower, const V& to_higher,
                                  V& grad_a, V& grad_b) {
  const V shared = (to_lower + to_higher) * Scalar<V>(0.5);
  grad_a = grad_a + choose(a < b, to_lower, choose(a > b, to_higher, shared));
  grad_b = grad_b + choose(a < b, to_higher, choose(a > b, to_lower, shared));
}

// Adds `upstream` times the derivatives of `iou_value` to `grad_a` and `grad_b`.
template <class V>
TORCHROI_INLINE void add_iou_gradient(const Box<V>& a, const Box<V>& b, IouKind kind, Scalar<V> eps,
                                      const V& upstream, Box<V>& grad_a, Box<V>& grad_b) {
  const Overlap<V> overlap(a, b);
  const V iou = overlap.iou();
  const V per_union = upstream / overlap.divisor();
  V by_union = -(per_union * iou);
  V by_hull_width{};
  V by_hull_height{};
  if (kind != IouKind::Plain) {
    const Extent<V> hull = enclosure(a, b);
    if (kind == IouKind::Generalized) {
      const V per_hull = ratio_or_zero(upstream, hull.area());
      const V by_hull = -(per_hull * ratio_or_zero(overlap.union_area, hull.area()));
      by_union = by_union + per_hull;
      by_hull_width = by_hull * hull.height;
      by_hull_height = by_hull * hull.width;
    } else {
      const CentreOffset<V> offset(a, b);
      const V diagonal = hull.squared_diagonal() + eps;
      const V per_diagonal = ratio_or_zero(upstream, diagonal);
      const V by_side = per_diagonal * ratio_or_zero(offset.squared(), diagonal) * Scalar<V>(2);
      by_hull_width = by_side * hull.width;
      by_hull_height = by_side * hull.height;
      const V dx = per_diagonal * offset.x;
      const V dy = per_diagonal * offset.y;
      add_corners(grad_a, Box<V>{-dx, -dy, -dx, -dy, V{}, V{}});
      add_corners(grad_b, Box<V>{dx, dy, dx, dy, V{}, V{}});
    }
  }
  if (kind == IouKind::Complete) {
    const Aspect<V> aspect(a, b, iou, eps);
    const V by_angle = upstream * aspect.weight * aspect.slope;
    grad_a.angle = grad_a.angle - by_angle;
    grad_b.angle = grad_b.angle + by_angle;
  }
  grad_a.area = grad_a.area + by_union;
  grad_b.area = grad_b.area + by_union;
  const Extent<V>& common = overlap.common;
  const V by_width = when(common.width > V{}, (per_union - by_union) * common.height);
  const V by_height = when(common.height > V{}, (per_union - by_union) * common.width);
  credit_edges(a.x1, b.x1, -by_hull_width, -by_width, grad_a.x1, grad_b.x1);
  credit_edges(a.y1, b.y1, -by_hull_height, -by_height, grad_a.y1, grad_b.y1);
  credit_edges(a.x2, b.x2, by_width, by_hull_width, grad_a.x2, grad_b.x2);
  credit_edges(a.y2, b.y2, by_height, by_hull_height, grad_a.y2, grad_b.y2);
}

// Note [Gradients of tiny boxes]
// The gradient for a side of 1e-20 is about 1e20, but on the way it divides by an area of 1e-40,
// which overflows float32. So where a denominator is tiny, the numerators are scaled down first and
// the result up afterwards. The scale is a power of two, and elsewhere 1, so it rounds nothing.
constexpr double kTinySide = 0x1p-30;
constexpr double kTinyArea = kTinySide * kTinySide;

template <class V>
TORCHROI_INLINE auto is_tiny(const V& denominator) {
  return (denominator > V{}) & (denominator < splat<V>(Scalar<V>(kTinyArea)));
}

template <class V>
struct Rescaling {
  V down, up;

  template <class Mask>
  TORCHROI_INLINE explicit Rescaling(const Mask& tiny)
      : down(choose(tiny, splat<V>(Scalar<V>(kTinyArea)), splat<V>(1))),
        up(choose(tiny, splat<V>(Scalar<V>(1 / kTinyArea)), splat<V>(1))) {}
};

// Whether `add_iou_gradient` is safe with this box, whatever the other: no denominator is smaller
// than its area. For other boxes, use `iou_gradients`.
template <class T>
TORCHROI_INLINE bool has_no_tiny_side(const Box<T>& box) {
  return box.x2 - box.x1 >= T(kTinySide) && box.y2 - box.y1 >= T(kTinySide);
}

template <class V>
TORCHROI_INLINE V squared_diagonal(const Box<V>& box) {
  const V width = box.x2 - box.x1;
  const V height = box.y2 - box.y1;
  return width * width + height * height;
}

template <class V>
TORCHROI_INLINE auto has_tiny_denominator(const Box<V>& a, const Box<V>& b, IouKind kind,
                                          Scalar<V> eps) {
  const auto tiny_union = is_tiny(Overlap<V>(a, b).union_area);
  if (kind == IouKind::Plain) return tiny_union;
  const Extent<V> hull = enclosure(a, b);
  if (kind == IouKind::Generalized) return tiny_union | is_tiny(hull.area());
  const auto tiny_so_far = tiny_union | is_tiny(hull.squared_diagonal() + eps);
  if (kind == IouKind::Distance) return tiny_so_far;
  return tiny_so_far | is_tiny(squared_diagonal(a)) | is_tiny(squared_diagonal(b));
}

// Moves the derivatives by area and angle onto the corners, multiplying those two by `up`.
template <class V>
TORCHROI_INLINE Box<V> fold_scaled(const Box<V>& box, const Box<V>& grad, IouKind kind,
                                   const V& up) {
  const V turn = kind == IouKind::Complete ? ratio_or_zero(grad.angle, squared_diagonal(box)) : V{};
  const V dx = (grad.area + turn) * ((box.y2 - box.y1) * up);
  const V dy = (grad.area - turn) * ((box.x2 - box.x1) * up);
  return {grad.x1 - dx, grad.y1 - dy, grad.x2 + dx, grad.y2 + dy, V{}, V{}};
}

// The gradient by a box's corners, from what `add_iou_gradient` has summed for it. The default kind
// suits every kind; naming another saves a division.
template <class V>
TORCHROI_INLINE Box<V> fold_gradient(const Box<V>& box, Box<V> grad,
                                     IouKind kind = IouKind::Complete) {
  if (kind != IouKind::Complete) return fold_scaled(box, grad, kind, splat<V>(1));
  const Rescaling<V> scale(is_tiny(squared_diagonal(box)));
  grad.area = grad.area * scale.down;
  grad.angle = grad.angle * scale.down;
  return fold_scaled(box, grad, kind, scale.up);
}

template <class V>
TORCHROI_INLINE Box<V> scale_corners(const Box<V>& box, const V& factor) {
  return {box.x1 * factor, box.y1 * factor, box.x2 * factor, box.y2 * factor, box.area, box.angle};
}

template <class V>
struct PairGradients {
  Box<V> by_a, by_b;
};

// `upstream` times the derivatives of `iou_value` by both boxes' corners, for boxes of any size.
template <class V>
TORCHROI_INLINE PairGradients<V> iou_gradients(const Box<V>& a, const Box<V>& b, IouKind kind,
                                               Scalar<V> eps, const V& upstream) {
  const Rescaling<V> scale(has_tiny_denominator(a, b, kind, eps));
  Box<V> by_a{};
  Box<V> by_b{};
  add_iou_gradient(a, b, kind, eps, upstream * scale.down, by_a, by_b);
  return {fold_scaled(a, scale_corners(by_a, scale.up), kind, scale.up),
          fold_scaled(b, scale_corners(by_b, scale.up), kind, scale.up)};
}

}  // namespace
}  // namespace torchroi
