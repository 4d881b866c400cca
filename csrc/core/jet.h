// A tensor with a tangent, as a value type for the geometry's formulas. Running the gradient
// formula on jets gives second derivatives, and being made of torch ops they can be differentiated
// again.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "geometry/arithmetic.h"

namespace torchroi {
namespace {

struct Jet {
  at::Tensor value = at::scalar_tensor(0);
  at::Tensor tangent = {};  // undefined for zero
};

template <>
struct ScalarOf<Jet> {
  using type = double;
};

inline at::Tensor sum_of(const at::Tensor& a, const at::Tensor& b) {
  return a.defined() && b.defined() ? a + b : a.defined() ? a : b;
}

template <class Factor>
at::Tensor scaled(const at::Tensor& tangent, const Factor& factor) {
  return tangent.defined() ? tangent * factor : tangent;
}

inline Jet operator*(const Jet& a, double b) {
  return {a.value * b, scaled(a.tangent, b)};
}
inline Jet operator+(const Jet& a, double b) {
  return {a.value + b, a.tangent};
}
inline Jet operator-(const Jet& a) {
  return a * -1.0;
}
inline Jet operator-(double a, const Jet& b) {
  return -b + a;
}
inline Jet operator+(const Jet& a, const Jet& b) {
  return {a.value + b.value, sum_of(a.tangent, b.tangent)};
}
inline Jet operator-(const Jet& a, const Jet& b) {
  return {a.value - b.value, sum_of(a.tangent, scaled(b.tangent, -1))};
}
inline Jet operator*(const Jet& a, const Jet& b) {
  return {a.value * b.value, sum_of(scaled(a.tangent, b.value), scaled(b.tangent, a.value))};
}
inline Jet operator/(const Jet& a, const Jet& b) {
  const at::Tensor quotient = a.value / b.value;
  const at::Tensor change = sum_of(a.tangent, scaled(scaled(b.tangent, quotient), -1));
  return {quotient, change.defined() ? change / b.value : change};
}

inline at::Tensor operator<(const Jet& a, const Jet& b) {
  return a.value < b.value;
}
inline at::Tensor operator>(const Jet& a, const Jet& b) {
  return a.value > b.value;
}
inline at::Tensor operator<=(const Jet& a, const Jet& b) {
  return a.value <= b.value;
}
inline at::Tensor operator>=(const Jet& a, const Jet& b) {
  return a.value >= b.value;
}
inline at::Tensor operator==(const Jet& a, const Jet& b) {
  return a.value == b.value;
}
inline at::Tensor operator!=(const Jet& a, const Jet& b) {
  return a.value != b.value;
}

inline Jet choose(const at::Tensor& mask, const Jet& a, const Jet& b) {
  const at::Tensor value = at::where(mask, a.value, b.value);
  if (!a.tangent.defined() && !b.tangent.defined()) return {value};
  if (!a.tangent.defined()) return {value, at::where(mask, 0, b.tangent)};
  return {value, b.tangent.defined() ? at::where(mask, a.tangent, b.tangent)
                                     : at::where(mask, a.tangent, 0)};
}

// Ties share the tangent.
inline Jet minimum(const Jet& a, const Jet& b) {
  return choose(a < b, a, choose(a > b, b, (a + b) * 0.5));
}
inline Jet maximum(const Jet& a, const Jet& b) {
  return -minimum(-a, -b);
}

inline Jet held_constant(const Jet& a) {
  return {a.value.detach()};
}

// atan2 from the right half-plane equals atan(y / x), and has derivatives where x is 0.
inline Jet ratio_angle(const Jet& y, const Jet& x) {
  const Jet rise = choose(x < Jet{}, -y, y);
  const Jet run = choose((x == Jet{}) & (y == Jet{}), splat<Jet>(1), choose(x < Jet{}, -x, x));
  const at::Tensor turn = sum_of(scaled(rise.tangent, run.value), scaled(run.tangent, -rise.value));
  // torch's vector and scalar atan2 round differently, and the thread count decides which elements
  // get which. Interleaved operands all get the scalar one.
  const at::Tensor both = at::stack({rise.value, run.value}, -1);
  return {both.select(-1, 0).atan2(both.select(-1, 1)),
          scaled(turn, (run * run + rise * rise).value.reciprocal())};
}

}  // namespace
}  // namespace torchroi
