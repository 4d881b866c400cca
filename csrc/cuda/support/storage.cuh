// Reading and writing the arithmetic type T, from and to any storage type S, singly or in packs.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/dtypes.h"
#include "cuda/support/launch.cuh"

namespace torchroi {
namespace {

template <class T, class S>
TORCHROI_DEVICE T decode(S stored) {
  if constexpr (std::is_same_v<S, Float16>) {
    return __half2float(__ushort_as_half(uint16_t(stored)));
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return __bfloat162float(__ushort_as_bfloat16(uint16_t(stored)));
  } else if constexpr (std::is_same_v<S, Bool>) {
    return T(stored != Bool{});
  } else {
    return T(stored);
  }
}

template <class S, class T>
TORCHROI_DEVICE void store(S* target, T value) {
  if constexpr (std::is_same_v<S, Float16>) {
    *target = S(__half_as_ushort(__float2half_rn(float(value))));
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    *target = S(__bfloat16_as_ushort(__float2bfloat16_rn(float(value))));
  } else {
    *target = S(value);
  }
}

// For an address that was kept in shared memory, where the compiler loses track of its kind.
TORCHROI_DEVICE void* in_global_memory(void* data) {
  __builtin_assume(__isGlobal(data));
  return data;
}

// Strides in bytes save the compiler from scaling each address anew.
template <class S>
TORCHROI_DEVICE S* bytes_after(S* data, int64_t bytes) {
  return reinterpret_cast<S*>(
      reinterpret_cast<std::conditional_t<std::is_const_v<S>, const char, char>*>(data) + bytes);
}

// A pack is the neighbouring channels that a thread handles together, so that it works out their
// geometry only once. It is 16 bytes of the arithmetic type, the most that one instruction loads.
template <class T>
constexpr int kPack = 16 / sizeof(T);

template <class S, int Width>
struct alignas(Width * sizeof(S)) Pack {
  S channels[Width];

  TORCHROI_DEVICE S& operator[](int c) { return channels[c]; }
  TORCHROI_DEVICE const S& operator[](int c) const { return channels[c]; }
};

template <int Width, class S>
TORCHROI_DEVICE Pack<S, Width> repeated(S value) {
  Pack<S, Width> pack;
#pragma unroll
  for (int c = 0; c < Width; ++c) pack[c] = value;
  return pack;
}

// Loads a pack `offset` bytes after each of the first `count` sources. Its channels are `stride`
// bytes apart, or if it is `Aligned` make one Pack that a single instruction loads.
template <bool Aligned, class S, int Count, int Width>
TORCHROI_DEVICE void load_packs(const S* const (&sources)[Count], int count, int64_t offset,
                                int64_t stride, Pack<S, Width> (&packs)[Count]) {
#pragma unroll
  for (int c = 0; c < (Aligned ? 1 : Width); ++c, offset += stride) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const S* source = bytes_after(sources[i], offset);
      if (Aligned && i < count) packs[i] = *reinterpret_cast<const Pack<S, Width>*>(source);
      if (!Aligned && i < count) packs[i][c] = *source;
    }
  }
}

template <class T, class S, int Width>
TORCHROI_DEVICE void add_scaled(Pack<T, Width>& sums, T weight, const Pack<S, Width>& values) {
#pragma unroll
  for (int c = 0; c < Width; ++c) sums[c] = std::fma(weight, decode<T>(values[c]), sums[c]);
}

}  // namespace
}  // namespace torchroi
