// Turning the CUDA runtime's errors into exceptions that say what to do.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace torchroi {
namespace {

// CUDA writes version 12.6 as 12060.
inline std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

inline std::string advice_on_driver() {
  int supported = 0;
  cudaDriverGetVersion(&supported);
  return ". torchroi was built with CUDA " + version_text(CUDART_VERSION) +
         ", but the driver supports up to CUDA " + version_text(supported) +
         ". Update the driver, or install torchroi from source on this machine";
}

inline std::string advice_on_card() {
  int device = 0;
  int major = 0;
  int minor = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  const std::string capability = std::to_string(major) + "." + std::to_string(minor);
  return ". This build of torchroi has no code for compute capability " + capability +
         ". Install it from source with TORCH_CUDA_ARCH_LIST=" + capability;
}

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("torchroi: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) message += advice_on_card();
  if (status == cudaErrorInsufficientDriver || status == cudaErrorCallRequiresNewerDriver ||
      status == cudaErrorUnsupportedPtxVersion) {
    message += advice_on_driver();
  }
  // The runtime also keeps the error for whoever asks next, who would take it for their own.
  cudaGetLastError();
  throw std::runtime_error(message);
}

}  // namespace
}  // namespace torchroi
