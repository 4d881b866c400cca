// Launching kernels, and the warp operations that they share.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/kernel.h"
#include "geometry/arithmetic.h"

#define TORCHROI_DEVICE __device__ __forceinline__

extern __shared__ __align__(16) char torchroi_shared_memory[];

namespace torchroi {
namespace {

constexpr Target kTarget = Target::Cuda;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// Work is cut finer until it makes about this many blocks, which fill a device.
constexpr int64_t kEnoughBlocks = 1024;

struct NoSharedMemory {};

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// A kernel may set kResidentBlocks, how many of its blocks must fit a multiprocessor's registers.
// Left to choose, the compiler gives large kernels too many registers, or too few and spills.
template <class Kernel, class = void>
constexpr int kResidentBlocksOf = 0;
template <class Kernel>
constexpr int kResidentBlocksOf<Kernel, std::void_t<decltype(Kernel::kResidentBlocks)>> =
    Kernel::kResidentBlocks;

// Limits are tuned for sm_90. On other targets the same code needs more registers.
constexpr int resident_blocks([[maybe_unused]] int tuned, [[maybe_unused]] int elsewhere) {
#if __CUDA_ARCH__ == 900
  return tuned;
#else
  return elsewhere;
#endif
}

// A kernel is a struct of arguments with kThreads, a type Shared, and operator()(block, shared).
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kResidentBlocksOf<Kernel>)
    run_blocks(const __grid_constant__ Kernel kernel, int64_t first_block) {
  kernel(first_block + blockIdx.x,
         *reinterpret_cast<typename Kernel::Shared*>(torchroi_shared_memory));
}

// Runs any number of blocks, on the current stream.
template <class Kernel>
void launch(const Runtime& runtime, const Kernel& kernel, int64_t blocks) {
  static_assert(sizeof(typename Kernel::Shared) <= 48 << 10);
  constexpr int64_t kMostBlocks = 1 << 30;
  cudaLaunchConfig_t config{};
  config.blockDim = dim3(Kernel::kThreads);
  config.dynamicSmemBytes = sizeof(typename Kernel::Shared);
  config.stream = static_cast<cudaStream_t>(runtime.stream());
  for (int64_t first = 0; first < blocks; first += kMostBlocks) {
    config.gridDim = dim3(unsigned(minimum(blocks - first, int64_t(kMostBlocks))));
    check_cuda(cudaLaunchKernelEx(&config, run_blocks<Kernel>, kernel, first));
  }
}

inline void fill_bytes(const Runtime& runtime, void* data, int value, int64_t bytes) {
  check_cuda(cudaMemsetAsync(data, value, bytes, static_cast<cudaStream_t>(runtime.stream())));
}

TORCHROI_DEVICE int thread_index() {
  return int(threadIdx.x);
}
TORCHROI_DEVICE int lane_index() {
  return int(threadIdx.x % kWarp);
}
TORCHROI_DEVICE int warp_index() {
  return int(threadIdx.x / kWarp);
}
TORCHROI_DEVICE unsigned lanes_below() {
  return (1u << lane_index()) - 1;
}

// Division as one multiplication, for a dividend whose product with the divisor is under 2^31.
struct Divisor {
  int value;
  unsigned inverse;

  static TORCHROI_DEVICE Divisor of(int value) { return {value, (1u << 31) / value + 1}; }

  // Replaces `number` by the quotient, and returns the remainder.
  TORCHROI_DEVICE int divide(int& number) const {
    const int dividend = number;
    number = int(__umulhi(2 * dividend, inverse));
    return dividend - number * value;
  }
};

// Both give every lane the result.
template <class T>
TORCHROI_DEVICE T warp_sum(T value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <class T>
TORCHROI_DEVICE T warp_max(T value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = maximum(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

}  // namespace
}  // namespace torchroi
