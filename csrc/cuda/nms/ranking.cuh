// Ordering each image's boxes by falling score, the lower index first among equals.
#pragma once

#include "cuda/support/launch.cuh"
#include "geometry/selection.h"

namespace torchroi {
namespace {

template <class Score>
using RankKey = decltype(rank_key(Score()));

// A box's rank is the number of boxes ahead of it. Quadratic, but one launch that fills the device,
// where a sort of a few thousand keys takes several small ones. A lane has a box; warps share the
// rest.
template <class Score>
struct RankByCounting {
  static constexpr int kThreads = 512, kWarps = kThreads / kWarp, kTile = 4096;
  struct Shared {
    RankKey<Score> keys[kTile];
    int ahead[kWarps][kWarp];
  };
  const Score* scores;
  int count;
  int64_t* order;

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int64_t blocks = ceil_div(count, kWarp), start = block / blocks * count;
    const int number = int(block % blocks) * kWarp + lane_index();
    const RankKey<Score> key = rank_key(scores[start + minimum(number, count - 1)]);
    int ahead = 0;
    for (int first = 0; first < count; first += kTile) {
      const int size = minimum(int(kTile), count - first);
#pragma unroll 4
      for (int i = thread_index(); i < size; i += kThreads)
        shared.keys[i] = rank_key(scores[start + first + i]);
      __syncthreads();
      // Earlier boxes are ahead with an equal key too.
      const int earlier = clamp(number - first, 0, size);
      int i = warp_index();
#pragma unroll 8
      for (; i < earlier; i += kWarps) ahead += shared.keys[i] <= key;
#pragma unroll 8
      for (; i < size; i += kWarps) ahead += shared.keys[i] < key;
      __syncthreads();
    }
    shared.ahead[warp_index()][lane_index()] = ahead;
    __syncthreads();
    if (warp_index() > 0 || number >= count) return;
    for (int warp = 1; warp < kWarps; ++warp) ahead += shared.ahead[warp][lane_index()];
    order[start + ahead] = number;
  }
};

template <class Score>
struct MakeRankKeys {
  static constexpr int kThreads = 256;
  using Shared = NoSharedMemory;
  const Score* scores;
  int64_t count;
  RankKey<Score>* keys;

  TORCHROI_DEVICE void operator()(int64_t block, Shared&) const {
    const int64_t index = block * kThreads + thread_index();
    if (index < count) keys[index] = rank_key(scores[index]);
  }
};

template <class Score>
const int64_t* rank_boxes(const Score* scores, int64_t images, int64_t count, Runtime& runtime) {
  constexpr int64_t kMostCounted = 8192, kMostComparisons = 1 << 28;
  const int64_t total = images * count;
  if (count <= kMostCounted && total * count <= kMostComparisons) {
    int64_t* order = runtime.allocate<int64_t>(total);
    launch(runtime, RankByCounting<Score>{scores, int(count), order},
           images * ceil_div(count, kWarp));
    return order;
  }
  auto* keys = runtime.allocate<RankKey<Score>>(total);
  launch(runtime, MakeRankKeys<Score>{scores, total, keys},
         ceil_div(total, MakeRankKeys<Score>::kThreads));
  return runtime.argsort(keys, sizeof(*keys) == 4 ? DType::Int32 : DType::Int64, images, count);
}

}  // namespace
}  // namespace torchroi
