// The boundary between ops and kernels. Kernels include no torch header, so that one build of them
// serves every torch version.
//
// An op describes its work in a "problem": a struct of checked sizes and raw pointers. A kernel is
// a function template `kernel<T>(problem, runtime)`, where T, float or double, is the arithmetic
// type. It registers itself under its problem's type, and is never called with an empty result. In
// a problem, a `void*` without a DType points to contiguous values of type T.
#pragma once

#include <cstdint>
#include <functional>
#include <typeinfo>

namespace torchroi {

// A Bool is one byte, and true unless that byte is 0.
enum class DType { Float32, Float64, Float16, BFloat16, UInt8, Bool, Int32, Int64 };

// What a kernel needs from torch.
class Runtime {
 public:
  virtual int thread_count() const = 0;
  // Runs `body` `copies` times, on as many of torch's threads.
  virtual void run_in_parallel(int copies, const std::function<void()>& body) = 0;
  // Device memory from torch's allocator, valid until the op returns.
  virtual void* allocate_bytes(int64_t bytes) = 0;
  // The stable ascending order of each row of Int32 or Int64 keys in device memory.
  virtual const int64_t* argsort(void* keys, DType dtype, int64_t rows, int64_t columns) = 0;
  // torch's current CUDA device, and its current stream there as a cudaStream_t. On the CPU they
  // are -1 and null.
  virtual int device_index() const = 0;
  virtual void* stream() const = 0;

  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

 protected:
  ~Runtime() = default;
};

enum class Target { Baseline, Avx2, Avx512, Cuda };

// One kernel for one target. Constructing it adds it to the list that `registered_kernels` starts.
struct RegisteredKernel {
  using Function = void (*)(const void* problem, Runtime& runtime);

  RegisteredKernel(const std::type_info& problem, Target target, Function float32,
                   Function float64);

  const char* problem;
  Target target;
  Function float32, float64;
  const RegisteredKernel* next;
};

const RegisteredKernel* registered_kernels();

// Registers the template `function` for kTarget, which each device's support header defines.
#define TORCHROI_REGISTER_KERNEL(Problem, function)                       \
  const RegisteredKernel function##_kernel(                               \
      typeid(Problem), kTarget,                                           \
      [](const void* problem, Runtime& runtime) {                         \
        function<float>(*static_cast<const Problem*>(problem), runtime);  \
      },                                                                  \
      [](const void* problem, Runtime& runtime) {                         \
        function<double>(*static_cast<const Problem*>(problem), runtime); \
      })

// One of two ways to get the same result, of which a kernel picks the faster. Tests and benchmarks
// can force the pick. Define a Route at namespace scope; those of one name are forced together.
class Route {
 public:
  enum class Forced { No, Never, Always };

  explicit Route(const char* name);

  // Whether to take the route. Ask only where it can do the work at all.
  bool taken_if(bool looks_faster) const {
    return *forced_ == Forced::No ? looks_faster : *forced_ == Forced::Always;
  }

 private:
  const Forced* forced_;
};

}  // namespace torchroi
