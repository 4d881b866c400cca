// Small kernels with the mistakes that the emulator must catch, and a way to watch a launch.
#include "cuda/support/launch.cuh"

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

// These launches ask a Runtime only for the device and the stream.
struct Placement final : Runtime {
  int device;
  void* current_stream;

  Placement(int device, void* stream) : device(device), current_stream(stream) {}
  int device_index() const override { return device; }
  void* stream() const override { return current_stream; }
  int thread_count() const override { abort(); }
  void run_in_parallel(int, const std::function<void()>&) override { abort(); }
  void* allocate_bytes(int64_t) override { abort(); }
  const int64_t* argsort(void*, DType, int64_t, int64_t) override { abort(); }
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Returns the launch's error, or null.
const char* run_faulty_kernel(int* output, int fault, int device, void* stream) {
  static std::string message;
  try {
    launch(Placement(device, stream), PassUp{output, fault}, 1);
    return nullptr;
  } catch (const std::runtime_error& error) {
    message = error.what();
    return message.c_str();
  }
}

void fill_with_zeros(void* data, int bytes, int device, void* stream) {
  fill_bytes(Placement(device, stream), data, 0, bytes);
}

emulator::HostThread* host_thread() {
  return &emulator::host_thread;
}
}
#pragma GCC visibility pop

}  // namespace torchroi
