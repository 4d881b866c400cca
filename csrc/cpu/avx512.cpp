// See Note [Instruction sets].
#ifdef __x86_64__
#define TORCHROI_TARGET "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx2,fma,f16c,popcnt"
#define TORCHROI_VECTOR_BYTES 64
#include "kernels.h"

const torchroi::Backend& torchroi::avx512_backend() {
  return kBackend;
}
#endif
