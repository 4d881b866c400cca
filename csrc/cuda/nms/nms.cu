// Hard NMS, resolved on the device. Boxes go in rank order, a chunk at a time: one kernel tests the
// chunk against itself and against the boxes kept so far, and another settles it. Memory is O(N).
#include "cuda/nms/box_list.cuh"
#include "cuda/nms/ranking.cuh"

namespace torchroi {
namespace {

constexpr int kChunk = 1024, kChunkWords = kChunk / kWarp;

// One image's workspace. A candidate is a box of the current chunk.
struct ChunkOverlaps {
  unsigned earlier[kChunkWords][kChunk];  // for each candidate, the earlier ones that overlap it
  bool hits_kept[kChunk];                 // set only after the first chunk
};

struct Chunk {
  NmsProblem problem;
  const int64_t* order;
  ChunkOverlaps* overlaps;
  int64_t first;
  int size;

  TORCHROI_DEVICE int64_t kept_before(int64_t image) const {
    return first == 0 ? 0 : problem.keep_count[image];
  }
  TORCHROI_DEVICE int64_t number(int64_t image, int candidate) const {
    return order[image * problem.count + first + candidate];
  }
  TORCHROI_DEVICE bool eligible(int64_t image, int candidate) const {
    return !problem.eligible || problem.eligible[image * problem.count + number(image, candidate)];
  }
};

// A block has a thread for each of some candidates, and one share of the boxes that could suppress
// them: a word of the chunk, or every `kept_shares`-th tile of those kept.
template <class T>
struct FindOverlaps {
  static constexpr int kThreads = 256;
  struct Member {
    Box<T> box;
    int64_t group;
  };
  struct Shared {
    BoxList<T, kThreads> boxes;
    int64_t groups[kThreads];
  };
  Chunk chunk;
  int kept_shares, kept_tile;

  TORCHROI_INLINE int words() const { return int(ceil_div(chunk.size, kWarp)); }
  TORCHROI_INLINE int parts() const { return int(ceil_div(chunk.size, kThreads)); }
  TORCHROI_INLINE int blocks_per_image() const { return parts() * (words() + kept_shares); }

  TORCHROI_DEVICE Member member(int64_t image, int64_t number) const {
    const int64_t index = image * chunk.problem.count + number;
    return {read_box<T>(chunk.problem.boxes, index),
            chunk.problem.groups ? chunk.problem.groups[index] : 0};
  }

  TORCHROI_DEVICE void list(const Member& other, Shared& shared) const {
    shared.boxes.set(thread_index(), other.box), shared.groups[thread_index()] = other.group;
  }

  // Which of the 32 listed boxes from `first` on, and before `end`, would suppress `own`.
  TORCHROI_DEVICE unsigned suppressors(const Member& own, int first, int end,
                                       const Shared& shared) const {
    unsigned found = 0;
    for (unsigned near = shared.boxes.meeting(own.box, first, end); near; near &= near - 1) {
      const int bit = __ffs(near) - 1;
      if (shared.groups[first + bit] != own.group) continue;
      if (iou_or_zero(shared.boxes[first + bit], own.box) > T(chunk.problem.iou_threshold))
        found |= 1u << bit;
    }
    return found;
  }

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int64_t image = block / blocks_per_image(), kept = chunk.kept_before(image);
    const int task = int(block % blocks_per_image()), share = task / parts(), part = task % parts();
    const bool only_later = share < words() && share * kWarp >= (part + 1) * kThreads;
    if (kept == chunk.problem.max_output || only_later) return;
    // Scores fall, so no candidate takes part after one that does not.
    if (!chunk.eligible(image, part * kThreads)) return;
    const int candidate = part * kThreads + thread_index();
    const Member own = member(image, chunk.number(image, minimum(candidate, chunk.size - 1)));
    if (share < words()) {
      const int other = share * kWarp + thread_index();
      if (thread_index() < kWarp && other < chunk.size)
        list(member(image, chunk.number(image, other)), shared);
      __syncthreads();
      if (candidate >= chunk.size) return;
      chunk.overlaps[image].earlier[share][candidate] =
          suppressors(own, 0, candidate - share * kWarp, shared);
      return;
    }
    const int64_t* keep = chunk.problem.keep + image * chunk.problem.max_output;
    bool hit = false;
    for (int64_t first = int64_t(share - words()) * kept_tile; first < kept;
         first += int64_t(kept_shares) * kept_tile) {
      const int count = int(minimum<int64_t>(kept_tile, kept - first));
      if (thread_index() < count) list(member(image, keep[first + thread_index()]), shared);
      __syncthreads();
      for (int i = 0; i < count; i += kWarp) hit |= suppressors(own, i, count, shared) != 0;
      __syncthreads();
    }
    // Blocks that race here all store the same value.
    if (hit) chunk.overlaps[image].hits_kept[candidate] = true;
  }
};

// A block for each image and a thread for each candidate. Warps settle their 32 in turn.
struct SettleChunk {
  static constexpr int kThreads = kChunk;
  struct Shared {
    unsigned kept[kChunkWords];
  };
  Chunk chunk;

  // In each round, lanes that no undecided lane overlaps are kept, and those that they overlap go.
  static TORCHROI_DEVICE unsigned settle_warp(bool undecided, unsigned earlier) {
    unsigned kept = 0;
    while (const unsigned open = __ballot_sync(kAllLanes, undecided)) {
      kept |= __ballot_sync(kAllLanes, undecided && (earlier & open) == 0);
      undecided = undecided && (earlier & open) != 0 && (earlier & kept) == 0;
    }
    return kept;
  }

  TORCHROI_DEVICE void operator()(int64_t image, Shared& shared) const {
    const NmsProblem& problem = chunk.problem;
    const int64_t before = chunk.kept_before(image);
    if (before == problem.max_output) return;
    ChunkOverlaps& overlaps = chunk.overlaps[image];
    const int candidate = thread_index(), words = int(ceil_div(chunk.size, kWarp));
    const int number = candidate < chunk.size ? int(chunk.number(image, candidate)) : -1;
    bool alive = number >= 0 && chunk.eligible(image, candidate) &&
                 (chunk.first == 0 || !overlaps.hits_kept[candidate]);
    overlaps.hits_kept[candidate] = false;
    // Loaded at once, to keep memory latency out of the serial part.
    unsigned earlier[kChunkWords];
#pragma unroll
    for (int word = 0; word < kChunkWords; ++word) {
      earlier[word] = alive && word <= warp_index() ? overlaps.earlier[word][candidate] : 0;
    }
    int total = int(before), place = 0;
    // Without the count, some compilers keep the loop, and so `earlier` in memory.
#pragma unroll kChunkWords
    for (int word = 0; word < kChunkWords; ++word) {
      if (word >= words) continue;
      if (word == warp_index()) {
        const unsigned kept = settle_warp(alive, earlier[word]);
        if (lane_index() == 0) shared.kept[word] = kept;
        place = total + votes_before_lane(kept);
      }
      __syncthreads();
      alive = alive && (earlier[word] & shared.kept[word]) == 0;
      total += __popc(shared.kept[word]);
    }
    int64_t* keep = problem.keep + image * problem.max_output;
    if (alive && place < problem.max_output) keep[place] = number;
    total = minimum(total, int(problem.max_output));
    if (candidate == 0) problem.keep_count[image] = total;
    if (chunk.first + chunk.size < problem.count) return;
    for (int rest = total + candidate; rest < problem.max_output; rest += kThreads) keep[rest] = -1;
  }
};

template <class T>
void nms(const NmsProblem& problem, Runtime& runtime) {
  constexpr int kMostShares = 256;
  const int64_t* order = nullptr;
  visit_scores(problem, [&](const auto* scores) {
    order = rank_boxes(scores, problem.images, problem.count, runtime);
  });
  // Images go in groups, which bounds the workspace.
  constexpr int64_t kImagesAtOnce = 256;
  ChunkOverlaps* overlaps =
      runtime.allocate<ChunkOverlaps>(minimum(problem.images, int64_t(kImagesAtOnce)));
  for (int64_t image = 0; image < problem.images; image += kImagesAtOnce) {
    const int64_t skipped = image * problem.count;
    NmsProblem some = problem;
    some.images = minimum(problem.images - image, int64_t(kImagesAtOnce));
    some.boxes = static_cast<const T*>(problem.boxes) + 4 * skipped;
    some.keep += image * problem.max_output, some.keep_count += image;
    if (some.eligible) some.eligible += skipped;
    if (some.groups) some.groups += skipped;
    for (int64_t first = 0; first < problem.count; first += kChunk) {
      const Chunk chunk{some, order + skipped, overlaps, first,
                        int(minimum<int64_t>(kChunk, problem.count - first))};
      const int64_t most_kept = minimum(first, problem.max_output);
      const int tile = most_kept > 4 * kMostShares * kWarp ? FindOverlaps<T>::kThreads : kWarp;
      const FindOverlaps<T> find{
          chunk, int(minimum<int64_t>(ceil_div(most_kept, tile), kMostShares)), tile};
      launch(runtime, find, some.images * find.blocks_per_image());
      launch(runtime, SettleChunk{chunk}, some.images);
    }
  }
}

TORCHROI_REGISTER_KERNEL(NmsProblem, nms);

}  // namespace
}  // namespace torchroi
