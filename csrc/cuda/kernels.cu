// The CUDA back end. Kernels keep to plain CUDA (one launch wrapper, full-warp collectives, 48 KB
// of shared memory, no waiting between blocks), so that the tests can also run them on a CPU.
#include "../backend.h"
#include "iou.cuh"
#include "match.cuh"
#include "nms.cuh"
#include "paste.cuh"
#include "roi_align.cuh"
#include "roi_align_backward.cuh"
#include "roi_pool.cuh"
#include "roi_pool_backward.cuh"
#include "soft_nms.cuh"

const torchroi::Backend& torchroi::cuda_backend() {
  static const Backend backend{TORCHROI_KERNELS(float), TORCHROI_KERNELS(double)};
  return backend;
}
