// The boundary between ops and kernels. Kernels include no torch header, so that they compile in
// seconds; what they need from torch arrives through a Runtime.
#pragma once

#include <cstdint>
#include <functional>

#include "problems.h"

namespace torchroi {

class Runtime {
 public:
  virtual int thread_count() const = 0;
  // Runs `body` `copies` times, on as many of torch's threads.
  virtual void run_in_parallel(int copies, const std::function<void()>& body) = 0;
  // Device memory from torch's allocator, valid until the op returns.
  virtual void* allocate_bytes(int64_t bytes) = 0;
  // The stable ascending order of each row of Int32 or Int64 keys in device memory.
  virtual const int64_t* argsort(void* keys, DType dtype, int64_t rows, int64_t columns) = 0;

  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

 protected:
  ~Runtime() = default;
};

// Every kernel of one device, for one arithmetic type. None is called with an empty result.
struct Kernels {
  void (*nms)(const NmsProblem&, Runtime&);
  void (*soft_nms)(const SoftNmsProblem&, Runtime&);
  void (*iou)(const IouProblem&, Runtime&);
  void (*iou_backward)(const IouBackwardProblem&, Runtime&);
  void (*match)(const MatchProblem&, Runtime&);
  void (*roi_align)(const RoiAlignProblem&, Runtime&);
  void (*roi_align_backward)(const RoiAlignProblem&, Runtime&);
  void (*roi_pool)(const RoiPoolProblem&, Runtime&);
  void (*roi_pool_backward)(const RoiPoolProblem&, Runtime&);
  void (*paste)(const PasteProblem&, Runtime&);
};

struct Backend {
  Kernels float32, float64;
};

// Lists the kernel templates of the enclosing namespace.
#define TORCHROI_KERNELS(T)                                                                      \
  Kernels {                                                                                      \
    nms<T>, soft_nms<T>, iou<T>, iou_backward<T>, match<T>, roi_align<T>, roi_align_backward<T>, \
        roi_pool<T>, roi_pool_backward<T>, paste<T>                                              \
  }

const Backend& baseline_backend();
const Backend& avx2_backend();
const Backend& avx512_backend();
const Backend& cuda_backend();

// Sends CPU tensors to other kernels, or with null to the usual ones. This is how the tests put
// emulated and sanitized kernels under the real ops.
extern "C" __attribute__((visibility("default"))) void torchroi_set_cpu_backend(
    const Backend* backend);

}  // namespace torchroi
