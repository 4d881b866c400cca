#include "stream.h"

#include <c10/cuda/CUDAStream.h>

cudaStream_t torchroi::current_stream() {
  return c10::cuda::getCurrentCUDAStream();
}
