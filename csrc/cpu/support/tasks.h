// Threads and their scratch memory. A task's result never depends on which thread runs it.
#pragma once

#include "core/kernel.h"
#include "cpu/support/simd.h"

namespace torchroi {
namespace {

// Uninitialised, cache-line-aligned memory that only grows.
template <class Item>
class Scratch {
 public:
  // Growing drops the contents.
  Item* reserve(int64_t count) {
    if (count > capacity_) {
      capacity_ = maximum(count, capacity_ + capacity_ / 2);
      memory_.reset(new char[capacity_ * sizeof(Item) + kCacheLine]);
      const uintptr_t address = uintptr_t(memory_.get());
      items_ = reinterpret_cast<Item*>((address + kCacheLine - 1) / kCacheLine * kCacheLine);
    }
    return items_;
  }
  Item* zeros(int64_t count) {
    if (count > 0) memset(static_cast<void*>(reserve(count)), 0, count * sizeof(Item));
    return items_;
  }
  Item* data() const { return items_; }
  Item& operator[](int64_t index) const { return items_[index]; }

 private:
  std::unique_ptr<char[]> memory_;
  Item* items_ = nullptr;
  int64_t capacity_ = 0;
};

// The least work that pays for waking a thread. Measured by `python -m benchmarks.box_costs`.
constexpr double kCyclesPerThread = 20000;

// The threads worth waking for a job of about this many CPU cycles.
inline int threads_for(const Runtime& runtime, double cycles) {
  if (cycles < 2 * kCyclesPerThread) return 1;
  return int(minimum<double>(runtime.thread_count(), cycles / kCyclesPerThread));
}

// Calls `run(task, state)` for each task, with one State for each thread. Threads take the next
// task as they come free.
template <class State, class Run>
void run_tasks_with(Runtime& runtime, int threads, int64_t tasks, const Run& run) {
  if (threads == 1 || tasks <= 1) {
    State state;
    for (int64_t task = 0; task < tasks; ++task) run(task, state);
    return;
  }
  std::atomic<int64_t> next{0};
  runtime.run_in_parallel(int(minimum<int64_t>(threads, tasks)), [&] {
    State state;
    for (int64_t task = next++; task < tasks; task = next++) run(task, state);
  });
}

// Calls `run(begin, end)` on one even share of [0, count) for each thread.
template <class Run>
void run_shares(Runtime& runtime, int threads, int64_t count, const Run& run) {
  const int64_t share = ceil_div(maximum<int64_t>(count, 1), threads);
  run_tasks_with<char>(runtime, threads, ceil_div(count, share), [&](int64_t task, char&) {
    run(task * share, minimum(count, (task + 1) * share));
  });
}

// Threads that first touch the same huge page at once each clear a copy of it, so an output that
// they write interleaved is faulted in beforehand, a share each.
inline void fault_in(Runtime& runtime, int threads, void* data, int64_t bytes) {
  constexpr int64_t kPage = 4096;
  constexpr int64_t kTwoHugePages = 4 << 20;
  if (threads == 1 || bytes < kTwoHugePages) return;
  run_shares(runtime, threads, bytes / kPage, [&](int64_t begin, int64_t end) {
    for (int64_t page = begin; page < end; ++page) static_cast<char*>(data)[page * kPage] = 0;
  });
}

}  // namespace
}  // namespace torchroi
