#pragma once

#include <cuda_runtime_api.h>

namespace torchroi {

// torch's current stream on the current device.
cudaStream_t current_stream();

}  // namespace torchroi
