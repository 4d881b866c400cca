// A thread's place in its block, and what the 32 lanes of a warp do together.
#pragma once

#include <cuda_runtime.h>

#include "geometry/arithmetic.h"

#define TORCHROI_DEVICE __device__ __forceinline__

namespace torchroi {
namespace {

constexpr int kWarp = 32;
constexpr int kHalfWarp = kWarp / 2;
constexpr unsigned kAllLanes = 0xffffffffu;

TORCHROI_DEVICE int thread_index() {
  return int(threadIdx.x);
}
TORCHROI_DEVICE int lane_index() {
  return int(threadIdx.x % kWarp);
}
TORCHROI_DEVICE int warp_index() {
  return int(threadIdx.x / kWarp);
}

// How many lanes before this one voted in `ballot`: a voter's place in a list of the voters.
TORCHROI_DEVICE int votes_before_lane(unsigned ballot) {
  return __popc(ballot & ((1u << lane_index()) - 1));
}

TORCHROI_DEVICE int lowest_bit(unsigned bits) {
  return __ffs(bits) - 1;
}
TORCHROI_DEVICE unsigned without_lowest_bit(unsigned bits) {
  return bits & (bits - 1);
}

// These give every lane the result.
template <class T>
TORCHROI_DEVICE T warp_sum(T value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <class T>
TORCHROI_DEVICE T warp_max(T value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = maximum(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

TORCHROI_DEVICE int warp_min(int value) {
  return -warp_max(-value);
}

}  // namespace
}  // namespace torchroi
