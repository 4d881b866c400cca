// See Note [Instruction sets].
#ifdef __x86_64__
#define TORCHROI_TARGET "avx2,fma,f16c,popcnt"
#define TORCHROI_VECTOR_BYTES 32
#include "kernels.h"

const torchroi::Backend& torchroi::avx2_backend() {
  return kBackend;
}
#endif
