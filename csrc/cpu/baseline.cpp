// SSE2 or NEON. See Note [Instruction sets].
#define TORCHROI_VECTOR_BYTES 16
#include "kernels.h"

const torchroi::Backend& torchroi::baseline_backend() {
  return kBackend;
}
