// Note [Instruction sets]
// Each CPU kernel file is compiled once for each instruction set, which TORCHROI_VECTOR_BYTES
// names: 16 for SSE2 or NEON, 32 for AVX2 and 64 for AVX-512. It includes this header first, and
// says TORCHROI_END_TARGET before it registers its kernels, since that code runs on every CPU.
// The target is switched by a pragma, after the standard headers, because a compiler flag would
// also put wide instructions into their inline functions, which the linker shares between files.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>
#ifdef __x86_64__
// GCC 12 warns about the deliberately undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/kernel.h"

#if TORCHROI_VECTOR_BYTES == 64
#define TORCHROI_TARGET "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx2,fma,f16c,popcnt"
#elif TORCHROI_VECTOR_BYTES == 32
#define TORCHROI_TARGET "avx2,fma,f16c,popcnt"
#endif

namespace torchroi {
namespace {
constexpr Target kTarget = TORCHROI_VECTOR_BYTES == 64   ? Target::Avx512
                           : TORCHROI_VECTOR_BYTES == 32 ? Target::Avx2
                                                         : Target::Baseline;
}
}  // namespace torchroi

#define TORCHROI_PRAGMA(text) _Pragma(#text)
#ifndef TORCHROI_TARGET
#define TORCHROI_BEGIN_TARGET(name)
#define TORCHROI_END_TARGET
#elif defined(__clang__)
#define TORCHROI_BEGIN_TARGET(name) \
  TORCHROI_PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#define TORCHROI_END_TARGET TORCHROI_PRAGMA(clang attribute pop)
#else
#define TORCHROI_BEGIN_TARGET(name) \
  TORCHROI_PRAGMA(GCC push_options) TORCHROI_PRAGMA(GCC target(name))
#define TORCHROI_END_TARGET TORCHROI_PRAGMA(GCC pop_options)
#endif

TORCHROI_BEGIN_TARGET(TORCHROI_TARGET)

// First, so that the geometry's templates see its overloads for vectors.
#include "cpu/support/simd.h"
