// The CPU kernels of one instruction set, to be compiled with sanitizers.
#include CPU_KERNELS

extern "C" __attribute__((visibility("default"))) const void* sanitized_backend() {
  return &torchroi::kBackend;
}
