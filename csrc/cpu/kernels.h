// Note [Instruction sets]
// Each of baseline.cpp, avx2.cpp and avx512.cpp compiles the same kernels through this file. The
// target is switched by a pragma, after the standard headers, because a compiler flag would also
// put wide instructions into the library's inline functions, which the linker shares between files.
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
#endif

#include "../backend.h"

#define TORCHROI_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define TORCHROI_BEGIN_TARGET(name) \
  TORCHROI_PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#define TORCHROI_END_TARGET TORCHROI_PRAGMA(clang attribute pop)
#else
#define TORCHROI_BEGIN_TARGET(name) \
  TORCHROI_PRAGMA(GCC push_options) TORCHROI_PRAGMA(GCC target(name))
#define TORCHROI_END_TARGET TORCHROI_PRAGMA(GCC pop_options)
#endif

#ifdef TORCHROI_TARGET
TORCHROI_BEGIN_TARGET(TORCHROI_TARGET)
#endif

// First, so that the geometry's templates see its overloads for vectors.
#include "simd.h"

#include "iou.h"
#include "match.h"
#include "nms.h"
#include "paste.h"
#include "roi_align.h"
#include "roi_align_backward.h"
#include "roi_pool.h"
#include "roi_pool_backward.h"
#include "soft_nms.h"

#ifdef TORCHROI_TARGET
TORCHROI_END_TARGET
#endif

namespace torchroi {
namespace {
constexpr Backend kBackend{TORCHROI_KERNELS(float), TORCHROI_KERNELS(double)};
}
}  // namespace torchroi
