// Vectors of the current instruction set's width, and what the compiler's operators do not cover.
#pragma once

#include "geometry/arithmetic.h"

#if TORCHROI_VECTOR_BYTES == 64
#define TORCHROI_X86(name) _mm512_##name
#elif TORCHROI_VECTOR_BYTES == 32
#define TORCHROI_X86(name) _mm256_##name
#elif defined(__x86_64__)
#define TORCHROI_X86(name) _mm_##name
#elif defined(__aarch64__)
#define TORCHROI_NEON
#endif

// Loops over a few vectors must unroll for those vectors to stay in registers.
#define TORCHROI_UNROLL _Pragma("GCC unroll 16")

namespace torchroi {
namespace {

constexpr int kVectorBytes = TORCHROI_VECTOR_BYTES;
constexpr int kCacheLine = 64;

template <class T, int Count>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Count)));
};
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::type;
// As many lanes of S as Vec<T> has.
template <class S, class T>
using VecLike = typename VectorOf<S, kLanes<T>>::type;
template <class T>
using LaneInt = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <class T>
using IntVec = Vec<LaneInt<T>>;

template <class T>
constexpr unsigned kEveryLane = (1u << kLanes<T>)-1;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// NEON's own minimum and maximum treat NaN and -0 otherwise than x86's, so it keeps the generic
// comparison and selection, which give x86's bits.
#ifdef TORCHROI_X86
TORCHROI_INLINE Vec<float> minimum(Vec<float> a, Vec<float> b) {
  return TORCHROI_X86(min_ps)(a, b);
}
TORCHROI_INLINE Vec<float> maximum(Vec<float> a, Vec<float> b) {
  return TORCHROI_X86(max_ps)(a, b);
}
TORCHROI_INLINE Vec<double> minimum(Vec<double> a, Vec<double> b) {
  return TORCHROI_X86(min_pd)(a, b);
}
TORCHROI_INLINE Vec<double> maximum(Vec<double> a, Vec<double> b) {
  return TORCHROI_X86(max_pd)(a, b);
}
#endif

TORCHROI_INLINE Vec<float> rounded_to_float32(Vec<float> values) {
  return values;
}
TORCHROI_INLINE Vec<double> rounded_to_float32(Vec<double> values) {
  using Floats = VecLike<float, double>;
  return __builtin_convertvector(__builtin_convertvector(values, Floats), Vec<double>);
}

template <class V>
TORCHROI_INLINE V multiply_add(V a, V b, V sum) {
#if TORCHROI_VECTOR_BYTES > 16
  if constexpr (sizeof(Scalar<V>) == 4) {
    return TORCHROI_X86(fmadd_ps)(a, b, sum);
  } else {
    return TORCHROI_X86(fmadd_pd)(a, b, sum);
  }
#elif defined(TORCHROI_NEON)
  if constexpr (sizeof(Scalar<V>) == 4) {
    return V(vfmaq_f32(float32x4_t(sum), float32x4_t(a), float32x4_t(b)));
  } else {
    return V(vfmaq_f64(float64x2_t(sum), float64x2_t(a), float64x2_t(b)));
  }
#else
  return a * b + sum;
#endif
}

// e^x for x <= 0, to about an ulp: a power of two times a short series.
template <class V, class T = std::decay_t<decltype(std::declval<V>()[0])>,
          class = std::enable_if_t<std::is_floating_point_v<T>>>
TORCHROI_INLINE V exp(V x) {
  constexpr bool kSingle = sizeof(T) == 4;
  constexpr int kDigits = std::numeric_limits<T>::digits - 1;
  constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds to an integer, and leaves it in the low bits.
  constexpr T kRounder = T(1.5) * T(int64_t(1) << kDigits);
  x = maximum(x, splat<V>(T(-1.3) * kBias));
  const V shifted = x * T(1.4426950408889634) + kRounder;
  const V twos = shifted - kRounder;
  // ln 2 in two parts, the first so short that its product is exact.
  const V rest = (x - twos * T(0.693145751953125)) - twos * T(1.42860682030941723e-6);
  V series = splat<V>(1);
  TORCHROI_UNROLL
  for (int power = kSingle ? 7 : 13; power > 0; --power) {
    series = multiply_add(series, rest * (T(1) / power), splat<V>(1));
  }
  // Two factors, so that a subnormal result rounds as it should.
  const IntVec<T> exponent = IntVec<T>(shifted) - IntVec<T>(splat<V>(kRounder));
  const IntVec<T> half = exponent >> 1;
  return series * V((half + kBias) << kDigits) * V((exponent - half + kBias) << kDigits);
}

// Bit i is set if lane i of a comparison's result is true.
template <class T, class Mask>
TORCHROI_INLINE unsigned movemask(Mask mask) {
#if TORCHROI_VECTOR_BYTES == 64
  if constexpr (sizeof(T) == 4) {
    return _mm512_movepi32_mask(__m512i(mask));
  } else {
    return _mm512_movepi64_mask(__m512i(mask));
  }
#elif defined(TORCHROI_X86)
  if constexpr (sizeof(T) == 4) {
    return TORCHROI_X86(movemask_ps)(Vec<T>(mask));
  } else {
    return TORCHROI_X86(movemask_pd)(Vec<T>(mask));
  }
#elif defined(TORCHROI_NEON)
  // NEON has no such instruction: each lane keeps its own bit, and the lanes are summed.
  if constexpr (sizeof(T) == 4) {
    return vaddvq_u32(vandq_u32(uint32x4_t(mask), uint32x4_t{1, 2, 4, 8}));
  } else {
    return unsigned(vaddvq_u64(vandq_u64(uint64x2_t(mask), uint64x2_t{1, 2})));
  }
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes<T>; ++lane) bits |= (mask[lane] & 1) << lane;
  return bits;
#endif
}

// Bit i is set if lane i of `a` is above that of `b`, or with OrEqual at least it.
template <bool OrEqual = false, class V>
TORCHROI_INLINE unsigned lanes_above(V a, V b) {
#if TORCHROI_VECTOR_BYTES == 64
  if constexpr (sizeof(Scalar<V>) == 4) {
    return _mm512_cmp_ps_mask(a, b, OrEqual ? _CMP_GE_OQ : _CMP_GT_OQ);
  } else {
    return _mm512_cmp_pd_mask(a, b, OrEqual ? _CMP_GE_OQ : _CMP_GT_OQ);
  }
#else
  return movemask<Scalar<V>>(OrEqual ? a >= b : a > b);
#endif
}

// Bit i is set if lane i of every one of `values` is at most its limit, `limits[k * stride]`.
template <class T, int Count>
TORCHROI_INLINE unsigned lanes_within(const Vec<T> (&values)[Count], const T* limits, int stride) {
#if TORCHROI_VECTOR_BYTES == 64
  if constexpr (sizeof(T) == 4) {
    __mmask16 bits = 0xffff;
    TORCHROI_UNROLL
    for (int k = 0; k < Count; ++k) {
      bits =
          _mm512_mask_cmp_ps_mask(bits, splat<Vec<T>>(limits[k * stride]), values[k], _CMP_GE_OQ);
    }
    return bits;
  }
#endif
  auto within = values[0] <= limits[0];
  TORCHROI_UNROLL
  for (int k = 1; k < Count; ++k) within &= values[k] <= limits[k * stride];
  return movemask<T>(within);
}

template <class V>
TORCHROI_INLINE bool any_nan(V vector) {
  return lanes_above<true>(vector, vector) != kEveryLane<Scalar<V>>;
}

template <class Pattern, class V, int... Lane>
TORCHROI_INLINE V shuffle_lanes(V a, V b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(Lane, sizeof...(Lane))...);
#else
  return __builtin_shuffle(a, b, IntVec<Scalar<V>>{Pattern::source(Lane, sizeof...(Lane))...});
#endif
}

// Lane i of the result is lane `Pattern::source(i, lanes)` of `a` followed by `b`.
template <class Pattern, class V>
TORCHROI_INLINE V shuffle(V a, V b) {
  return shuffle_lanes<Pattern>(a, b, std::make_integer_sequence<int, kLanes<Scalar<V>>>{});
}

// Interleaves the first or second halves of each group of lanes.
template <int Group, int Half>
struct Zip {
  static constexpr int source(int lane, int lanes) {
    return lane / Group * Group + Half * Group / 2 + lane % Group / 2 + lane % 2 * lanes;
  }
};

// Takes the even or odd groups of lanes.
template <int Group, int Parity>
struct Unzip {
  static constexpr int source(int lane, int) {
    return (lane / Group * 2 + Parity) * Group + lane % Group;
  }
};

// Exchanges lanes that are `Distance` apart.
template <int Distance>
struct Swap {
  static constexpr int source(int lane, int) { return lane ^ Distance; }
};

// Shuffles inside 128 bits are the cheap ones, so small squares go first and then move as wholes.
template <class T>
TORCHROI_INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int kSide = 16 / sizeof(T);
  constexpr int kSquares = kLanes<T> / kSide;
  Vec<T> next[kLanes<T>];
  TORCHROI_UNROLL
  for (int round = 1; round < kSide; round *= 2) {
    TORCHROI_UNROLL
    for (int row = 0; row < kLanes<T>; row += 2) {
      const int from = row / kSide * kSide + row % kSide / 2;
      next[row] = shuffle<Zip<kSide, 0>>(rows[from], rows[from + kSide / 2]);
      next[row + 1] = shuffle<Zip<kSide, 1>>(rows[from], rows[from + kSide / 2]);
    }
    TORCHROI_UNROLL
    for (int row = 0; row < kLanes<T>; ++row) rows[row] = next[row];
  }
  TORCHROI_UNROLL
  for (int round = 1; round < kSquares; round *= 2) {
    TORCHROI_UNROLL
    for (int row = 0; row < kLanes<T> / 2; ++row) {
      const int from = row / kSide * 2 * kSide + row % kSide;
      next[row] = shuffle<Unzip<kSide, 0>>(rows[from], rows[from + kSide]);
      next[row + kLanes<T> / 2] = shuffle<Unzip<kSide, 1>>(rows[from], rows[from + kSide]);
    }
    TORCHROI_UNROLL
    for (int row = 0; row < kLanes<T>; ++row) rows[row] = next[row];
  }
}

enum class Reduction { Sum, Min, Max };

template <Reduction How, class V, int Distance = kLanes<Scalar<V>> / 2>
TORCHROI_INLINE Scalar<V> reduce_lanes(V vector) {
  if constexpr (Distance == 0) {
    return vector[0];
  } else {
    const V other = shuffle<Swap<Distance>>(vector, vector);
    return reduce_lanes<How, V, Distance / 2>(How == Reduction::Sum   ? vector + other
                                              : How == Reduction::Min ? minimum(vector, other)
                                                                      : maximum(vector, other));
  }
}

template <class T>
TORCHROI_INLINE IntVec<T> lane_numbers() {
  IntVec<T> numbers{};
  TORCHROI_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// Appends `base + i` for each set bit i of 16, and returns the new end. May write 16 entries.
TORCHROI_INLINE uint32_t* append_set_bits(uint32_t* end, uint32_t base, unsigned bits) {
#if TORCHROI_VECTOR_BYTES == 64
  const __m512i entries = __m512i(Vec<uint32_t>(lane_numbers<float>()) + base);
  _mm512_storeu_si512(end, _mm512_mask_compress_epi32(entries, bits, entries));
  return end + __builtin_popcount(bits);
#else
  // Looking nibbles up avoids a mispredicted branch for each bit.
  static constexpr VectorOf<uint32_t, 4>::type kPositions[16] = {
      {},  {0},    {1},    {0, 1},    {2},    {0, 2},    {1, 2},    {0, 1, 2},
      {3}, {0, 3}, {1, 3}, {0, 1, 3}, {2, 3}, {0, 2, 3}, {1, 2, 3}, {0, 1, 2, 3}};
  static constexpr uint8_t kCounts[16] = {0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4};
  TORCHROI_UNROLL
  for (uint32_t shift = 0; shift < 16; shift += 4) {
    const auto entries = kPositions[bits >> shift & 15] + (base + shift);
    memcpy(end, &entries, sizeof(entries));
    end += kCounts[bits >> shift & 15];
  }
  return end;
#endif
}

}  // namespace
}  // namespace torchroi
