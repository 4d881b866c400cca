// Reading and writing the arithmetic type T, from and to any storage type S.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../dtypes.h"
#include "launch.cuh"

namespace torchroi {
namespace {

template <class T, class S>
TORCHROI_DEVICE T decode(S stored) {
  if constexpr (std::is_same_v<S, Float16>) {
    return __half2float(__ushort_as_half(uint16_t(stored)));
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return __bfloat162float(__ushort_as_bfloat16(uint16_t(stored)));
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

// A thread handles this many channels at once, so that it works out their geometry only once.
constexpr int kPack = 8;

template <class S>
struct alignas(kPack * sizeof(S) < 16 ? kPack * sizeof(S) : 16) Pack {
  S channels[kPack];
};

// How to reach one pack's channels from the first.
struct PackAccess {
  int64_t stride;
  int count;
  bool whole;  // as one aligned Pack
};

TORCHROI_DEVICE bool has_whole_packs(const FeatureMap& map, int64_t channels) {
  const int64_t steps = channels | map.image_stride | map.row_stride | map.column_stride;
  return map.channel_stride == 1 && steps % kPack == 0 &&
         reinterpret_cast<uintptr_t>(map.data) % 16 == 0;
}

// Channels past the count read as zero.
template <class T, class S>
TORCHROI_DEVICE void load_pack(const S* source, PackAccess access, T (&values)[kPack]) {
  if (access.whole) {
    const Pack<S> pack = *reinterpret_cast<const Pack<S>*>(source);
#pragma unroll
    for (int c = 0; c < kPack; ++c) values[c] = decode<T>(pack.channels[c]);
  } else if (access.count >= kPack) {
#pragma unroll
    for (int c = 0; c < kPack; ++c, source += access.stride) values[c] = decode<T>(*source);
  } else {
#pragma unroll
    for (int c = 0; c < kPack; ++c, source += access.stride)
      values[c] = c < access.count ? decode<T>(*source) : T(0);
  }
}

template <class T>
TORCHROI_DEVICE void add_scaled(T (&sums)[kPack], T weight, const T (&values)[kPack]) {
#pragma unroll
  for (int c = 0; c < kPack; ++c) sums[c] = std::fma(weight, values[c], sums[c]);
}

template <class T, class S>
TORCHROI_DEVICE void store_pack(S* target, PackAccess access, const T (&values)[kPack]) {
  if (access.whole) {
    Pack<S> pack;
#pragma unroll
    for (int c = 0; c < kPack; ++c) store(&pack.channels[c], values[c]);
    *reinterpret_cast<Pack<S>*>(target) = pack;
  } else {
#pragma unroll
    for (int c = 0; c < kPack; ++c) {
      if (c < access.count) store(target + c * access.stride, values[c]);
    }
  }
}

}  // namespace
}  // namespace torchroi
