// Ordering each image's boxes by falling score, the lower index first among equals.
//
// A box's rank is the number of boxes ahead of it. Counting them is quadratic, but is one launch
// that fills the device, where a sort of a few thousand keys takes several small ones. A block
// takes 32 boxes, one for each lane. Every warp holds the same 32, and compares them with a
// different share of all the keys. Larger problems go to torch's sort.
#pragma once

#include "cuda/support/launch.cuh"
#include "geometry/selection.h"

namespace torchroi {
namespace {

template <class Score>
using RankKey = decltype(rank_key(Score()));

template <class Score>
struct RankByCounting {
  static constexpr int kThreads = 512;
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr int kTile = 4096;  // keys in shared memory at once
  struct Shared {
    RankKey<Score> keys[kTile];
    int ahead[kWarps][kWarp];
  };
  const Score* scores;
  int count;
  int64_t* order;

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int64_t blocks = ceil_div(count, kWarp);
    const int64_t start = block / blocks * count;
    const int box = int(block % blocks) * kWarp + lane_index();
    const RankKey<Score> key = rank_key(scores[start + minimum(box, count - 1)]);
    int ahead = 0;
    for (int first = 0; first < count; first += kTile) {
      const int size = minimum(int(kTile), count - first);
#pragma unroll 4
      for (int i = thread_index(); i < size; i += kThreads) {
        shared.keys[i] = rank_key(scores[start + first + i]);
      }
      __syncthreads();
      // Earlier boxes are ahead with an equal key too.
      const int earlier = clamp(box - first, 0, size);
      int i = warp_index();
#pragma unroll 8
      for (; i < earlier; i += kWarps) ahead += shared.keys[i] <= key;
#pragma unroll 8
      for (; i < size; i += kWarps) ahead += shared.keys[i] < key;
      __syncthreads();
    }
    shared.ahead[warp_index()][lane_index()] = ahead;
    __syncthreads();
    if (warp_index() > 0 || box >= count) return;
    for (int warp = 1; warp < kWarps; ++warp) ahead += shared.ahead[warp][lane_index()];
    order[start + ahead] = box;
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

const Route kCounting("cuda_nms_rank_by_counting");

inline bool ranks_by_counting(int64_t images, int64_t count) {
  // Tuned: boxes in an image, and comparisons in all, up to which counting beats sorting.
  constexpr int64_t kMostBoxes = 8192;
  constexpr int64_t kMostComparisons = 1 << 28;
  return kCounting.taken_if(count <= kMostBoxes && images * count * count <= kMostComparisons);
}

// Returns [images, count]: the box that has each rank.
template <class Score>
const int64_t* rank_boxes(const Score* scores, int64_t images, int64_t count, Runtime& runtime) {
  const int64_t total = images * count;
  if (ranks_by_counting(images, count)) {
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
