// Hard NMS's parallel step: what could suppress each candidate. Start with nms.cu.
//
// A block has a thread for each of 256 candidates, and one share of their rivals, which it lists in
// shared memory. An image's shares are the words of the chunk, and then `kept_shares` shares of the
// boxes kept so far, which are dealt out in lists of `kept_list`.
#pragma once

#include "cuda/nms/box_list.cuh"
#include "cuda/nms/nms_chunk.cuh"

namespace torchroi {
namespace {

template <class T>
struct FindOverlaps {
  static constexpr int kThreads = 256;
  struct GroupedBox {
    Box<T> box;
    int64_t group;
  };
  struct Shared {
    BoxList<T, kThreads> boxes;
    int64_t groups[kThreads];
  };
  Chunk chunk;
  int kept_shares;
  int kept_list;

  TORCHROI_INLINE int blocks_per_share() const { return int(ceil_div(chunk.size, kThreads)); }
  TORCHROI_INLINE int blocks_per_image() const {
    return blocks_per_share() * (chunk.words() + kept_shares);
  }

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int64_t image = block / blocks_per_image();
    const int64_t kept = chunk.kept_before(image);
    const int within_image = int(block % blocks_per_image());
    const int share = within_image / blocks_per_share();
    const int first_candidate = within_image % blocks_per_share() * kThreads;
    const bool share_is_word = share < chunk.words();
    const bool rivals_are_later = share_is_word && share * kWarp >= first_candidate + kThreads;
    if (kept == chunk.problem.max_output || rivals_are_later) return;
    // Scores fall, so no candidate takes part after one that does not.
    if (!chunk.eligible(image, first_candidate)) return;

    const int candidate = first_candidate + thread_index();
    const GroupedBox own = read(image, chunk.box_index(image, minimum(candidate, chunk.size - 1)));
    if (share_is_word) {
      test_word(image, candidate, own, share, shared);
    } else if (hits_kept(image, own, share - chunk.words(), kept, shared)) {
      // Blocks that race here all store the same value.
      chunk.overlaps[image].hits_kept[candidate] = true;
    }
  }

  TORCHROI_DEVICE void test_word(int64_t image, int candidate, const GroupedBox& own, int word,
                                 Shared& shared) const {
    const int rival = word * kWarp + thread_index();
    if (thread_index() < kWarp && rival < chunk.size) {
      list(read(image, chunk.box_index(image, rival)), shared);
    }
    __syncthreads();
    if (candidate >= chunk.size) return;
    chunk.overlaps[image].earlier[word][candidate] =
        suppressors(own, 0, candidate - word * kWarp, shared);
  }

  TORCHROI_DEVICE bool hits_kept(int64_t image, const GroupedBox& own, int share, int64_t kept,
                                 Shared& shared) const {
    const int64_t* keep = chunk.problem.keep + image * chunk.problem.max_output;
    bool hit = false;
    for (int64_t first = int64_t(share) * kept_list; first < kept;
         first += int64_t(kept_shares) * kept_list) {
      const int count = int(minimum<int64_t>(kept_list, kept - first));
      if (thread_index() < count) list(read(image, keep[first + thread_index()]), shared);
      __syncthreads();
      for (int i = 0; i < count; i += kWarp) hit |= suppressors(own, i, count, shared) != 0;
      __syncthreads();
    }
    return hit;
  }

  TORCHROI_DEVICE GroupedBox read(int64_t image, int64_t box_index) const {
    const int64_t index = image * chunk.problem.count + box_index;
    return {read_box<T>(chunk.problem.boxes, index),
            chunk.problem.groups ? chunk.problem.groups[index] : 0};
  }

  TORCHROI_DEVICE void list(const GroupedBox& rival, Shared& shared) const {
    shared.boxes.set(thread_index(), rival.box);
    shared.groups[thread_index()] = rival.group;
  }

  // Which of the 32 listed boxes from `first` on, and before `end`, would suppress `own`.
  TORCHROI_DEVICE unsigned suppressors(const GroupedBox& own, int first, int end,
                                       const Shared& shared) const {
    unsigned found = 0;
    unsigned near = shared.boxes.meeting(own.box, first, end);
    for (; near; near = without_lowest_bit(near)) {
      const int bit = lowest_bit(near);
      if (shared.groups[first + bit] != own.group) continue;
      const T iou = iou_or_zero(shared.boxes[first + bit], own.box);
      if (iou > T(chunk.problem.iou_threshold)) found |= 1u << bit;
    }
    return found;
  }
};

// Short lists make more blocks. Long ones need fewer barriers, once there are blocks enough.
const Route kLongKeptLists("cuda_nms_long_kept_lists");

template <class T>
FindOverlaps<T> plan_overlaps(const Chunk& chunk) {
  // Tuned: the most shares of the kept boxes; and the most short lists in a share.
  constexpr int kMostShares = 256;
  constexpr int kMostShortLists = 4;
  const int64_t most_kept = minimum(chunk.first, chunk.problem.max_output);
  const bool many_kept = most_kept > kMostShares * kMostShortLists * kWarp;
  const int list = kLongKeptLists.taken_if(many_kept) ? FindOverlaps<T>::kThreads : kWarp;
  return {chunk, int(minimum<int64_t>(ceil_div(most_kept, list), kMostShares)), list};
}

}  // namespace
}  // namespace torchroi
