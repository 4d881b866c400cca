// Note [One formula for every value type]
// The rules in this folder are templates over a value type V: a scalar on the host or the GPU, a
// SIMD vector, or a tensor with a tangent. They branch on values only through the functions here,
// which a value type may overload. Everything has internal linkage, because these headers are
// compiled once per instruction set and the linker must not swap one copy for another.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __CUDACC__
#define TORCHROI_INLINE __host__ __device__ __forceinline__
#else
#define TORCHROI_INLINE inline __attribute__((always_inline))
#endif

namespace torchroi {
namespace {

using std::exp;  // Other value types add overloads.

template <class V, class = void>
struct ScalarOf {
  using type = V;
};
template <class V>
struct ScalarOf<V, std::void_t<decltype(std::declval<V&>()[0])>> {
  using type = std::decay_t<decltype(std::declval<V&>()[0])>;
};
template <class V>
using Scalar = typename ScalarOf<V>::type;

template <class V>
TORCHROI_INLINE V splat(Scalar<V> value) {
  return value - V{};
}

template <class Mask, class V>
TORCHROI_INLINE V choose(const Mask& mask, const V& if_true, const V& if_false) {
  return mask ? if_true : if_false;
}

template <class Mask, class V>
TORCHROI_INLINE V when(const Mask& mask, const V& value) {
  return choose(mask, value, V{});
}

// With a NaN, these two return either operand.
template <class V>
TORCHROI_INLINE V minimum(const V& a, const V& b) {
  return choose(a < b, a, b);
}

template <class V>
TORCHROI_INLINE V maximum(const V& a, const V& b) {
  return choose(a > b, a, b);
}

#ifdef __CUDA_ARCH__
TORCHROI_INLINE float minimum(float a, float b) {
  return fminf(a, b);
}
TORCHROI_INLINE float maximum(float a, float b) {
  return fmaxf(a, b);
}
#endif

template <class V>
TORCHROI_INLINE V clamp(const V& value, const V& low, const V& high) {
  return minimum(maximum(value, low), high);
}

template <class V>
TORCHROI_INLINE V ratio_or_zero(const V& numerator, const V& denominator) {
  return when(denominator != V{}, numerator / choose(denominator == V{}, splat<V>(1), denominator));
}

template <class V>
TORCHROI_INLINE V rounded_to_float32(V value) {
  return V(float(value));
}

// Marks a value that derivatives treat as a constant.
template <class V>
TORCHROI_INLINE V held_constant(const V& value) {
  return value;
}

template <class T>
TORCHROI_INLINE bool is_finite(T value) {
  return value - value == 0;
}

template <class To, class From>
TORCHROI_INLINE To reinterpret_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

TORCHROI_INLINE int64_t ceil_div(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

constexpr double kPi = 3.14159265358979323846;

// atan(y / x), and 0 for 0 / 0. A series, since the C library's takes no vectors.
template <class V>
TORCHROI_INLINE V ratio_angle(const V& y, const V& x) {
  using T = Scalar<V>;
  const V ratio = when((y != V{}) | (x != V{}), y / x);
  const V size = choose(ratio < V{}, -ratio, ratio);
  // Turning by 45 or 90 degrees leaves a tangent of at most tan(22.5 degrees).
  const auto steep = size > splat<V>(T(2.414213562373095));
  const auto flat = size < splat<V>(T(0.414213562373095));
  const V rest = choose(flat, size, choose(steep, T(-1) / size, (size - T(1)) / (size + T(1))));
  const V turn = choose(flat, V{}, choose(steep, splat<V>(T(kPi / 2)), splat<V>(T(kPi / 4))));
  V series{};
  for (int power = sizeof(T) == 4 ? 17 : 41; power > 0; power -= 2) {
    series = T(1) / T(power) - series * (rest * rest);
  }
  const V angle = turn + rest * series;
  return choose(ratio < V{}, -angle, angle);
}

// A half-open range of pixels or bins.
struct Span {
  int begin, end;

  TORCHROI_INLINE int size() const { return end - begin; }
  TORCHROI_INLINE bool empty() const { return end <= begin; }
  TORCHROI_INLINE bool contains(int index) const { return index >= begin && index < end; }
  TORCHROI_INLINE Span within(Span other) const {
    return {maximum(begin, other.begin), minimum(end, other.end)};
  }
  TORCHROI_INLINE bool overlaps(Span other) const { return !within(other).empty(); }
  TORCHROI_INLINE Span joined(Span other) const {
    if (empty()) return other;
    return other.empty() ? *this : Span{minimum(begin, other.begin), maximum(end, other.end)};
  }
};

}  // namespace
}  // namespace torchroi
