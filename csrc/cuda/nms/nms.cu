// Hard NMS, resolved on the device in O(N) memory. Boxes are ranked by score, and then taken a
// chunk of 1,024 at a time. The boxes of the current chunk are the candidates, and 32 of them make
// a word of a bit mask. Each chunk takes two launches:
//
//   1. Many blocks find, for each candidate, the earlier candidates that overlap it, and whether a
//      box kept from an earlier chunk does (nms_overlaps.cuh). That is all the arithmetic.
//   2. One block for each image settles which candidates are kept, with a thread for each. This
//      step is serial by nature, so it works only on bits: the warps take turns, and each settles
//      its word with a few ballots.
//
// Groups are compared pair by pair, which saves a second sort.
#include "cuda/nms/nms_overlaps.cuh"
#include "cuda/nms/ranking.cuh"

namespace torchroi {
namespace {

struct SettleChunk {
  static constexpr int kThreads = kChunk;
  struct Shared {
    unsigned kept[kChunkWords];
  };
  Chunk chunk;

  // Returns the ballot of the lanes kept. Each time round, a lane that no undecided lane could
  // suppress is kept, and those that it suppresses drop out.
  static TORCHROI_DEVICE unsigned settle_word(bool undecided, unsigned earlier) {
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
    const int candidate = thread_index();
    const int words = chunk.words();
    const int box_index = candidate < chunk.size ? int(chunk.box_index(image, candidate)) : -1;
    bool alive = box_index >= 0 && chunk.eligible(image, candidate) &&
                 (chunk.first == 0 || !overlaps.hits_kept[candidate]);
    overlaps.hits_kept[candidate] = false;  // for the next chunk

    // Loaded at once, to keep memory latency out of the serial part.
    unsigned earlier[kChunkWords];
#pragma unroll
    for (int word = 0; word < kChunkWords; ++word) {
      earlier[word] = alive && word <= warp_index() ? overlaps.earlier[word][candidate] : 0;
    }
    int total = int(before);  // boxes kept so far
    int place = 0;            // this candidate's among them
    // Without the count, some compilers keep the loop, and so `earlier` in memory.
#pragma unroll kChunkWords
    for (int word = 0; word < kChunkWords; ++word) {
      if (word >= words) continue;
      if (word == warp_index()) {
        const unsigned kept = settle_word(alive, earlier[word]);
        if (lane_index() == 0) shared.kept[word] = kept;
        place = total + votes_before_lane(kept);
      }
      __syncthreads();
      alive = alive && (earlier[word] & shared.kept[word]) == 0;
      total += __popc(shared.kept[word]);
    }

    int64_t* keep = problem.keep + image * problem.max_output;
    if (alive && place < problem.max_output) keep[place] = box_index;
    total = minimum(total, int(problem.max_output));
    if (candidate == 0) problem.keep_count[image] = total;
    if (chunk.first + chunk.size < problem.count) return;
    // This was the last chunk.
    for (int rest = total + candidate; rest < problem.max_output; rest += kThreads) keep[rest] = -1;
  }
};

// The problem for `count` images from `first` on. Its scores are not needed once they are ranked.
template <class T>
NmsProblem slice_images(NmsProblem problem, int64_t first, int64_t count) {
  const int64_t skipped = first * problem.count;
  problem.images = count;
  problem.boxes = static_cast<const T*>(problem.boxes) + 4 * skipped;
  problem.scores = nullptr;
  problem.keep += first * problem.max_output;
  problem.keep_count += first;
  if (problem.eligible) problem.eligible += skipped;
  if (problem.groups) problem.groups += skipped;
  return problem;
}

template <class T>
void nms(const NmsProblem& problem, Runtime& runtime) {
  const int64_t* order = nullptr;
  visit_scores(problem, [&](const auto* scores) {
    order = rank_boxes(scores, problem.images, problem.count, runtime);
  });
  // This bounds the workspace, at 34 MB.
  constexpr int64_t kImagesAtOnce = 256;
  ChunkOverlaps* overlaps = runtime.allocate<ChunkOverlaps>(minimum(problem.images, kImagesAtOnce));
  for (int64_t image = 0; image < problem.images; image += kImagesAtOnce) {
    const int64_t images = minimum(problem.images - image, kImagesAtOnce);
    const NmsProblem slice = slice_images<T>(problem, image, images);
    for (int64_t first = 0; first < problem.count; first += kChunk) {
      const int size = int(minimum<int64_t>(kChunk, problem.count - first));
      const Chunk chunk{slice, order + image * problem.count, overlaps, first, size};
      const FindOverlaps<T> find = plan_overlaps<T>(chunk);
      launch(runtime, find, images * find.blocks_per_image());
      launch(runtime, SettleChunk{chunk}, images);
    }
  }
}

TORCHROI_REGISTER_KERNEL(NmsProblem, nms);

}  // namespace
}  // namespace torchroi
