// Small kernels with the mistakes that the emulator must catch.
#include "cuda/launch.cuh"

namespace torchroi {
namespace {

enum Fault { kNone, kMissingBarrier, kDivergentBarrier, kWritesPastOutput, kWritesPastShared };

// Each thread outputs the number of the thread one warp below, or its own in the first warp.
struct PassUp {
  static constexpr int kThreads = 64;
  struct Shared {
    int numbers[kThreads];
  };
  int* output;
  int fault;

  void operator()(int64_t, Shared& shared) const {
    reinterpret_cast<int*>(&shared)[thread_index() + (fault == kWritesPastShared)] = thread_index();
    if (fault != kMissingBarrier && (fault != kDivergentBarrier || warp_index() == 0))
      __syncthreads();
    output[thread_index() + (fault == kWritesPastOutput)] = shared.numbers[lane_index()];
  }
};

}  // namespace

// Returns the launch's error, or null.
extern "C" __attribute__((visibility("default"))) const char* run_faulty_kernel(int* output,
                                                                                int fault) {
  try {
    launch(PassUp{output, fault}, 1);
    return nullptr;
  } catch (const std::runtime_error&) {
    return cudaGetErrorString(cudaErrorLaunchFailure);
  }
}

}  // namespace torchroi
