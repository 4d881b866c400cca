// Loading and storing vectors of the arithmetic type T, from and to any storage type S.
#pragma once

#include "core/dtypes.h"
#include "cpu/support/simd.h"

namespace torchroi {
namespace {

// The first `bytes` of a vector, and zeros.
template <class Raw>
TORCHROI_INLINE Raw load_bytes(const void* source, int bytes) {
  Raw raw{};
#if TORCHROI_VECTOR_BYTES == 64
  const __m512i wide = _mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, bytes), source);
  memcpy(&raw, &wide, sizeof(raw));
#else
#if TORCHROI_VECTOR_BYTES == 32
  if constexpr (sizeof(Raw) == 32) {
    const auto mask = __m256i(lane_numbers<float>() < bytes / 4);
    return Raw(_mm256_maskload_ps(static_cast<const float*>(source), mask));
  }
#endif
  const auto* elements = static_cast<const char*>(source);
  TORCHROI_UNROLL
  for (int lane = 0; lane < int(sizeof(Raw) / sizeof(raw[0])); ++lane) {
    Scalar<Raw> element = 0;
    const int offset = lane * sizeof(element);
    if (offset < bytes) memcpy(&element, elements + offset, sizeof(element));
    raw[lane] = element;
  }
#endif
  return raw;
}

template <class Raw>
TORCHROI_INLINE void store_bytes(void* target, Raw raw, int bytes) {
#if TORCHROI_VECTOR_BYTES == 64
  const uint64_t mask = _bzhi_u64(~0ull, bytes);
  if constexpr (sizeof(Raw) == 64) return _mm512_mask_storeu_epi8(target, mask, __m512i(raw));
  if constexpr (sizeof(Raw) == 32) return _mm256_mask_storeu_epi8(target, mask, __m256i(raw));
  if constexpr (sizeof(Raw) == 16) return _mm_mask_storeu_epi8(target, mask, __m128i(raw));
#endif
  TORCHROI_UNROLL
  for (int lane = 0; lane < int(sizeof(Raw) / sizeof(raw[0])); ++lane) {
    const Scalar<Raw> element = raw[lane];
    const int offset = lane * sizeof(element);
    if (offset < bytes) memcpy(static_cast<char*>(target) + offset, &element, sizeof(element));
  }
}

// Compilers split these conversions into several instructions when left to themselves.
template <class T, class Narrow>
TORCHROI_INLINE VecLike<uint32_t, T> zero_extend(Narrow narrow) {
  using Words = VecLike<uint32_t, T>;
#if TORCHROI_VECTOR_BYTES == 64
  if constexpr (sizeof(T) == 4 && sizeof(Narrow) == 32) {
    return Words(_mm512_cvtepu16_epi32(__m256i(narrow)));
  }
  if constexpr (sizeof(T) == 4 && sizeof(Narrow) == 16) {
    return Words(_mm512_cvtepu8_epi32(__m128i(narrow)));
  }
#elif TORCHROI_VECTOR_BYTES == 32
  if constexpr (sizeof(T) == 4 && sizeof(Narrow) == 16) {
    return Words(_mm256_cvtepu16_epi32(__m128i(narrow)));
  }
  if constexpr (sizeof(T) == 4 && sizeof(Narrow) == 8) {
    return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(reinterpret_bits<int64_t>(narrow))));
  }
#elif defined(TORCHROI_NEON)
  if constexpr (sizeof(T) == 4 && sizeof(Narrow) == 8) return Words(vmovl_u16(uint16x4_t(narrow)));
  if constexpr (sizeof(T) == 4 && sizeof(Narrow) == 4) {
    const uint8x8_t bytes = vcreate_u8(reinterpret_bits<uint32_t>(narrow));
    return Words(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
  }
#endif
  return __builtin_convertvector(narrow, Words);
}

template <class T>
TORCHROI_INLINE VecLike<float, T> widen_float16(VecLike<uint16_t, T> halves) {
#if TORCHROI_VECTOR_BYTES == 64
  if constexpr (sizeof(T) == 4) return _mm512_cvtph_ps(__m256i(halves));
#elif TORCHROI_VECTOR_BYTES == 32
  if constexpr (sizeof(T) == 4) return _mm256_cvtph_ps(__m128i(halves));
#elif defined(TORCHROI_NEON)
  if constexpr (sizeof(T) == 4) return Vec<T>(vcvt_f32_f16(float16x4_t(halves)));
#endif
  using Floats = VecLike<float, T>;
  using Words = VecLike<uint32_t, T>;
  const Words bits = zero_extend<T>(halves);
  const Words size = bits & 0x7fff;
  const Words normal = (size << 13) + ((127 - 15) << 23);
  const Floats subnormal = __builtin_convertvector(VecLike<int32_t, T>(size), Floats) * 0x1p-24f;
  const Words value = size < 0x400    ? Words(subnormal)
                      : size < 0x7c00 ? normal
                                      : normal | 0x7f800000;
  return Floats(value | (bits & 0x8000) << 16);
}

// Both narrowings round to the nearest even value.
template <class T>
TORCHROI_INLINE VecLike<uint16_t, T> narrow_float16(VecLike<float, T> floats) {
  using Halves = VecLike<uint16_t, T>;
#if TORCHROI_VECTOR_BYTES > 16
  if constexpr (sizeof(T) == 4) return Halves(TORCHROI_X86(cvtps_ph)(floats, 0));
#elif defined(TORCHROI_NEON)
  if constexpr (sizeof(T) == 4) return Halves(vcvt_f16_f32(float32x4_t(floats)));
#endif
  using Floats = VecLike<float, T>;
  using Words = VecLike<uint32_t, T>;
  const Words size = Words(floats) & 0x7fffffff;
  const Words normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Adding 0.5 leaves the count of 2^-24 steps in the low bits.
  const Words subnormal = Words(Floats(size) + 0.5f) & 0x7ff;
  const Words special = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words value = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : special;
  return __builtin_convertvector(value | (Words(floats) >> 16 & 0x8000), Halves);
}

template <class T>
TORCHROI_INLINE VecLike<uint16_t, T> narrow_bfloat16(VecLike<float, T> floats) {
  using Words = VecLike<uint32_t, T>;
  const Words bits = Words(floats);
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(floats == floats ? rounded : Words{} + 0x7fc0,
                                 VecLike<uint16_t, T>);
}

template <class T, class S>
TORCHROI_INLINE Vec<T> decode(VecLike<Bits<S>, T> raw) {
  if constexpr (std::is_same_v<S, Float16>) {
    return __builtin_convertvector(widen_float16<T>(raw), Vec<T>);
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return __builtin_convertvector((VecLike<float, T>)(zero_extend<T>(raw) << 16), Vec<T>);
  } else if constexpr (std::is_same_v<S, uint8_t>) {
    return __builtin_convertvector((VecLike<int32_t, T>)zero_extend<T>(raw), Vec<T>);
  } else if constexpr (std::is_same_v<S, Bool>) {
    return minimum(decode<T, uint8_t>(raw), splat<Vec<T>>(1));
  } else {
    return __builtin_convertvector(raw, Vec<T>);
  }
}

// int32_t storage takes the lanes' bits as integers.
template <class T, class S>
TORCHROI_INLINE VecLike<Bits<S>, T> encode(Vec<T> values) {
  using Floats = VecLike<float, T>;
  using Raw = VecLike<Bits<S>, T>;
  if constexpr (std::is_same_v<S, Float16>) {
    return narrow_float16<T>(__builtin_convertvector(values, Floats));
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return narrow_bfloat16<T>(__builtin_convertvector(values, Floats));
  } else if constexpr (std::is_same_v<S, int32_t>) {
    return __builtin_convertvector(IntVec<T>(values), Raw);
  } else if constexpr (sizeof(S) == 1) {
    using Words = VecLike<int32_t, T>;
    return __builtin_convertvector(__builtin_convertvector(values, Words), Raw);
  } else {
    return __builtin_convertvector(values, Raw);
  }
}

template <class T, class S>
TORCHROI_INLINE Vec<T> load(const S* source) {
  VecLike<Bits<S>, T> raw;
  memcpy(&raw, source, sizeof(raw));
  return decode<T, S>(raw);
}

// Lanes from `count` on are zero, and their memory is not touched.
template <class T, class S>
TORCHROI_INLINE Vec<T> load(const S* source, int64_t count) {
  if (count >= kLanes<T>) return load<T>(source);
  return decode<T, S>(load_bytes<VecLike<Bits<S>, T>>(source, count * sizeof(S)));
}

template <class T, class S>
TORCHROI_INLINE Vec<T> load(const S* source, int64_t count, int64_t stride) {
  if (stride == 1) return load<T>(source, count);
  using Raw = VecLike<Bits<S>, T>;
  if (stride == 0) {
    return when(lane_numbers<T>() < LaneInt<T>(minimum<int64_t>(count, kLanes<T>)),
                decode<T, S>(splat<Raw>(Bits<S>(*source))));
  }
  Bits<S> gathered[kLanes<T>] = {};
  const int lanes = minimum<int64_t>(count, kLanes<T>);
  for (int lane = 0; lane < lanes; ++lane) gathered[lane] = Bits<S>(source[lane * stride]);
  return decode<T, S>(reinterpret_bits<Raw>(gathered));
}

template <class T, class S>
TORCHROI_INLINE T load_one(const S* source) {
  if constexpr (std::is_same_v<S, BFloat16>) {
    return reinterpret_bits<float>(uint32_t(*source) << 16);
  } else if constexpr (std::is_same_v<S, Float16>) {
#if TORCHROI_VECTOR_BYTES > 16
    return _cvtsh_ss(uint16_t(*source));
#elif defined(TORCHROI_NEON)
    return float(reinterpret_bits<float16_t>(*source));
#else
    return load<T>(source, 1)[0];
#endif
  } else if constexpr (std::is_same_v<S, Bool>) {
    return T(*source != Bool{});
  } else {
    return T(*source);
  }
}

template <class T, class S>
TORCHROI_INLINE void store(S* target, Vec<T> values, int64_t count = kLanes<T>) {
  const auto raw = encode<T, S>(values);
  if (count >= kLanes<T>) {
    memcpy(target, &raw, sizeof(raw));
  } else {
    store_bytes(target, raw, count * sizeof(S));
  }
}

template <class T, class S>
void store_run(S* target, const T* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    store<T>(target + i, load<T>(values + i, count - i), count - i);
  }
}

// An output of this size does not stay in the cache anyway: it is about the size of an L3.
constexpr int64_t kStreamedBytes = 16 << 20;

// `target` is aligned to a vector.
TORCHROI_INLINE void stream_vector(void* target, const void* source) {
#ifdef TORCHROI_X86
  TORCHROI_X86(stream_ps)(static_cast<float*>(target),
                          load<float>(static_cast<const float*>(source)));
#else
  memcpy(target, source, kVectorBytes);
#endif
}

// A copy that bypasses the cache, so that the lines it overwrites are not fetched first. The thread
// must call `finish_streaming` before another reads them.
inline void stream_bytes(void* target, const void* source, int64_t bytes) {
  char* to = static_cast<char*>(target);
  const char* from = static_cast<const char*>(source);
  const int64_t head = minimum<int64_t>(bytes, -uintptr_t(to) % kCacheLine);
  const int64_t end = head + (bytes - head) / kCacheLine * kCacheLine;
  if (head > 0) memcpy(to, from, head);
  for (int64_t i = head; i < end; i += kVectorBytes) stream_vector(to + i, from + i);
  if (end < bytes) memcpy(to + end, from + end, bytes - end);
}

TORCHROI_INLINE void finish_streaming() {
#ifdef TORCHROI_X86
  _mm_sfence();
#endif
}

}  // namespace
}  // namespace torchroi
