// Runs CUDA kernels on the CPU. Each thread of a block is a fiber that runs until it reaches a
// barrier or a warp collective. A warp runs as far as it can before the next one starts, which is
// the order most likely to expose a missing barrier.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

constexpr size_t kSharedBytes = 48 << 10;
alignas(16) char torchroi_shared_memory[kSharedBytes + 4096];
dim3 threadIdx, blockIdx;
thread_local emulator::HostThread emulator::host_thread;

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
// The odd part spreads the stacks' tops over the cache.
constexpr size_t kStackBytes = (128 << 10) + 320;

enum class Schedule { Forward, Reversed, Shuffled };
enum class Stop { Barrier, Collective, Exit };

// swapcontext makes a system call, so contexts only start fibers and builtins switch them. `noipa`
// keeps callers from assuming that a switch preserves any scratch register.
using Context = void* [5];

struct Fiber {
  Context home, resume;
  char* stack = nullptr;
  Stop stop;
  int site;
  uint64_t value;
};

Fiber fibers[kMostThreads];
Context scheduler;
const std::function<void()>* current_kernel;
uint64_t exchanged[kWarp + 1];  // each lane's value, then their ballot
Schedule schedule = Schedule::Forward;
std::minstd_rand generator;
std::string failure;
thread_local std::string last_failure;
std::mutex device;

[[noreturn]] __attribute__((noipa, no_sanitize_address)) void jump(Context to) {
  __builtin_longjmp(to, 1);
}

__attribute__((noipa, no_sanitize_address)) void switch_context(Context from, Context to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void stop_at(Stop stop, int site) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.stop = stop;
  fiber.site = site;
  switch_context(fiber.resume, scheduler);
}

__attribute__((no_sanitize_address)) void fiber_main() {
  if (__builtin_setjmp(fibers[threadIdx.x].home) != 0) (*current_kernel)();
  fibers[threadIdx.x].stop = Stop::Exit;
  fibers[threadIdx.x].site = 0;
  jump(scheduler);
}

__attribute__((noipa, no_sanitize_address)) void start_fiber(unsigned thread) {
  static ucontext_t context;
  static char* stacks =
      static_cast<char*>(mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  getcontext(&context);
  context.uc_stack = {fibers[thread].stack = stacks + thread * kStackBytes, 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

std::vector<unsigned> in_schedule_order(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (schedule == Schedule::Reversed) std::reverse(order.begin(), order.end());
  if (schedule == Schedule::Shuffled) std::shuffle(order.begin(), order.end(), generator);
  return order;
}

bool stopped_together(const Fiber* first, unsigned count) {
  const bool together = std::all_of(first, first + count, [&](const Fiber& fiber) {
    return fiber.stop == first->stop && fiber.site == first->site;
  });
  if (!together && failure.empty()) failure = "threads diverged at a barrier or a warp collective";
  return failure.empty();
}

// Runs a warp to its next barrier or its end.
bool run_warp(unsigned warp, const std::vector<unsigned>& lanes, bool from_start) {
  Fiber* first = fibers + warp * kWarp;
  for (;; from_start = false) {
    for (const unsigned lane : lanes) {
      threadIdx.x = warp * kWarp + lane;
      switch_context(scheduler, from_start ? first[lane].home : first[lane].resume);
      if (!failure.empty()) return false;
    }
    if (!stopped_together(first, kWarp)) return false;
    if (first->stop != Stop::Collective) return true;
    exchanged[kWarp] = 0;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      exchanged[lane] = first[lane].value;
      exchanged[kWarp] |= (first[lane].value & 1) << lane;
    }
  }
}

bool run_block(unsigned threads, size_t shared_bytes) {
  memset(torchroi_shared_memory, 0xff, shared_bytes);
  const std::vector<unsigned> lanes = in_schedule_order(kWarp);
  for (bool from_start = true;; from_start = false) {
    for (const unsigned warp : in_schedule_order(threads / kWarp)) {
      if (!run_warp(warp, lanes, from_start)) return false;
    }
    if (!stopped_together(fibers, threads)) return false;
    if (fibers[0].stop == Stop::Exit) return true;
  }
}

void check_limits(const cudaLaunchConfig_t& config) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y * grid.z != 1) failure = "bad grid size";
  if (block.x == 0 || block.x > kMostThreads || block.x % kWarp || block.y * block.z != 1)
    failure = "bad block size";
  if (config.dynamicSmemBytes > kSharedBytes) failure = "too much shared memory";
}

// As in CUDA, an error is also left pending until cudaGetLastError takes it.
cudaError_t fail(cudaError_t error, const std::string& reason) {
  last_failure = reason;
  emulator::host_thread.pending = error;
  return error;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t) {
  return last_failure.c_str();
}

cudaError_t cudaGetLastError() {
  return std::exchange(emulator::host_thread.pending, cudaSuccess);
}

cudaError_t cudaGetDevice(int* index) {
  *index = emulator::host_thread.device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  emulator::host_thread.device = index;
  return cudaSuccess;
}

// The emulated machine has a driver for CUDA 12.6 and a card of compute capability 7.0.
cudaError_t cudaDriverGetVersion(int* version) {
  *version = 12060;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 7 : 0;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  emulator::host_thread.last_stream = stream;
  memset(data, value, bytes);
  return cudaSuccess;
}

__attribute__((no_sanitize_address)) void emulated_assert_fail(const char* condition, const char*,
                                                               unsigned, const char*) noexcept {
  failure.assign("device-side assertion: ").append(condition);
  jump(scheduler);
}

cudaError_t emulator::launch(const cudaLaunchConfig_t& config,
                             const std::function<void()>& kernel) {
  const std::lock_guard<std::mutex> lock(device);
  host_thread.last_stream = config.stream;
  if (host_thread.launches_fail_with) return fail(host_thread.launches_fail_with, "refused");
  failure.clear();
  check_limits(config);
  if (!failure.empty()) return fail(cudaErrorLaunchFailure, failure);
  const unsigned threads = config.blockDim.x;
  for (unsigned thread = 0; thread < threads; ++thread) {
    if (!fibers[thread].stack) start_fiber(thread);
  }
  current_kernel = &kernel;
  ASAN_POISON_MEMORY_REGION(torchroi_shared_memory, sizeof(torchroi_shared_memory));
  ASAN_UNPOISON_MEMORY_REGION(torchroi_shared_memory, config.dynamicSmemBytes);
  for (const unsigned block : in_schedule_order(config.gridDim.x)) {
    blockIdx.x = block;
    if (run_block(threads, config.dynamicSmemBytes)) continue;
    // The fibers' frames are abandoned, with the sanitizer's marks still on them.
    ASAN_UNPOISON_MEMORY_REGION(fibers[0].stack, threads * kStackBytes);
    return fail(cudaErrorLaunchFailure, failure);
  }
  return cudaSuccess;
}

void emulator::wait_for_block(int site) {
  stop_at(Stop::Barrier, site);
}

const uint64_t* emulator::exchange(unsigned mask, uint64_t value, int site) {
  if (mask != ~0u) failure = "a warp collective must name every lane";
  fibers[threadIdx.x].value = value;
  stop_at(Stop::Collective, site);
  return exchanged;
}

extern "C" __attribute__((visibility("default"))) void set_schedule(int order) {
  schedule = Schedule(order);
  generator.seed();
}
