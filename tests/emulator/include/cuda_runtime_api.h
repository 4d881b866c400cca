// The part of CUDA that the kernels use, for the host compiler. See emulator.cpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define CUDART_VERSION 13000

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInsufficientDriver = 35,
  cudaErrorCallRequiresNewerDriver = 36,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorLaunchFailure = 719,
};
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor };
using cudaStream_t = struct EmulatedStream*;

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

extern dim3 threadIdx, blockIdx;

namespace emulator {

template <class To, class From>
To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

// The state that the CUDA runtime keeps for each host thread, and hooks for tests.
struct HostThread {
  int device = 0;
  cudaError_t pending = cudaSuccess;
  cudaStream_t last_stream = nullptr;
  cudaError_t launches_fail_with = cudaSuccess;
};
extern thread_local HostThread host_thread;

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);

// `site` tells calls apart, so that threads which meet at different ones are caught.
void wait_for_block(int site);
// Waits for the whole warp, and returns the value that each lane passed.
const uint64_t* exchange(unsigned mask, uint64_t value, int site);

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA limits a kernel's parameters");
  return emulator::launch(*config, [&] { kernel(arguments...); });
}

inline void __syncthreads(int site = __builtin_LINE()) {
  emulator::wait_for_block(site);
}

inline void __syncwarp(unsigned mask = ~0u, int site = __builtin_LINE()) {
  emulator::exchange(mask, 0, site);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int site = __builtin_LINE()) {
  return unsigned(emulator::exchange(mask, vote, site)[32]);
}

inline bool __any_sync(unsigned mask, bool vote, int site = __builtin_LINE()) {
  return __ballot_sync(mask, vote, site) != 0;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int site = __builtin_LINE()) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  const uint64_t* lanes = emulator::exchange(mask, bits, site);
  memcpy(&value, &lanes[(threadIdx.x % 32) ^ distance], sizeof(T));
  return value;
}

inline int __popc(unsigned bits) {
  return __builtin_popcount(bits);
}
inline unsigned __umulhi(unsigned a, unsigned b) {
  return unsigned(uint64_t(a) * b >> 32);
}
inline int __ffs(unsigned bits) {
  return __builtin_ffs(bits);
}

// Threads take turns, so any read-modify-write is atomic. Only integer ones are offered.
inline void atomicOr(unsigned* target, unsigned bits) {
  *target |= bits;
}
inline void atomicMax(unsigned* target, unsigned value) {
  *target = value > *target ? value : *target;
}
inline void atomicMax(unsigned long long* target, unsigned long long value) {
  *target = value > *target ? value : *target;
}
