// Launching kernels. Every kernel is a struct that holds its arguments and has:
//   kThreads                     the threads in a block
//   Shared                       the layout of a block's shared memory
//   operator()(block, shared)    what each thread runs; `block` counts from 0, in 64 bits
// docs/cuda-kernels.md has the words that the kernels use, and how to measure again each constant
// that is marked "Tuned".
#pragma once

#include "core/kernel.h"
#include "cuda/support/errors.cuh"
#include "cuda/support/warp.cuh"

extern __shared__ __align__(16) char torchroi_shared_memory[];

namespace torchroi {
namespace {

constexpr Target kTarget = Target::Cuda;

// Tuned: blocks that fill a device. Work is cut finer until it makes about this many.
constexpr int64_t kEnoughBlocks = 1024;

struct NoSharedMemory {};

// A kernel may set kResidentBlocks, how many of its blocks must fit a multiprocessor's registers.
// Left to choose, as it is by 0, the compiler gives large kernels too many registers, or too few
// and spills.
template <class Kernel, class = void>
constexpr int kResidentBlocksOf = 0;
template <class Kernel>
constexpr int kResidentBlocksOf<Kernel, std::void_t<decltype(Kernel::kResidentBlocks)>> =
    Kernel::kResidentBlocks;

// Tuned: blocks on a multiprocessor of sm_90. On other targets the same code needs more registers.
constexpr int resident_blocks([[maybe_unused]] int tuned, [[maybe_unused]] int elsewhere) {
#if __CUDA_ARCH__ == 900
  return tuned;
#else
  return elsewhere;
#endif
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kResidentBlocksOf<Kernel>)
    run_blocks(const __grid_constant__ Kernel kernel, int64_t first_block) {
  kernel(first_block + blockIdx.x,
         *reinterpret_cast<typename Kernel::Shared*>(torchroi_shared_memory));
}

// Note [Two CUDA runtimes]
// This library has its own copy of the CUDA runtime. The copies share the driver, so torch's
// pointers and streams are valid here, and the context that torch made current on this thread is
// ours too. Only where none is current would our copy pick a device of its own. So the device is
// set if it differs, and otherwise left alone, which keeps a context that the caller chose.
inline cudaStream_t enter_torchs_stream(const Runtime& runtime) {
  int device = 0;
  check_cuda(cudaGetDevice(&device));
  if (device != runtime.device_index()) check_cuda(cudaSetDevice(runtime.device_index()));
  return static_cast<cudaStream_t>(runtime.stream());
}

// Runs any number of blocks, on torch's current device and stream.
template <class Kernel>
void launch(const Runtime& runtime, const Kernel& kernel, int64_t blocks) {
  static_assert(sizeof(typename Kernel::Shared) <= 48 << 10, "every card has 48 KB for a block");
  constexpr int64_t kMostBlocks = 1 << 30;
  cudaLaunchConfig_t config{};
  config.blockDim = dim3(Kernel::kThreads);
  config.dynamicSmemBytes = sizeof(typename Kernel::Shared);
  config.stream = enter_torchs_stream(runtime);
  for (int64_t first = 0; first < blocks; first += kMostBlocks) {
    config.gridDim = dim3(unsigned(minimum(blocks - first, int64_t(kMostBlocks))));
    check_cuda(cudaLaunchKernelEx(&config, run_blocks<Kernel>, kernel, first));
  }
}

inline void fill_bytes(const Runtime& runtime, void* data, int value, int64_t bytes) {
  check_cuda(cudaMemsetAsync(data, value, bytes, enter_torchs_stream(runtime)));
}

}  // namespace
}  // namespace torchroi
