// The one check that pooling makes on the device, since the host never reads the RoIs.
#pragma once

// A bad image index must stop the kernel in release builds too.
#undef NDEBUG
#include <cassert>

#include "cuda/support/warp.cuh"

namespace torchroi {
namespace {

TORCHROI_DEVICE void assert_names_image(int64_t image) {
  assert(image >= 0 &&
         "mask_indices, or the image index of boxes, must be a whole number within the batch");
}

}  // namespace
}  // namespace torchroi
