// The shipped kernels and launchers, compiled for the host.
#include "cuda/kernels.cu"

extern "C" __attribute__((visibility("default"))) const void* emulated_backend() {
  return &torchroi::cuda_backend();
}
