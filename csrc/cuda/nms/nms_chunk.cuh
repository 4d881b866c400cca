// What hard NMS's two kernels share. Start with nms.cu, which defines the words.
#pragma once

#include "cuda/support/launch.cuh"
#include "ops/nms/problem.h"

namespace torchroi {
namespace {

// As many candidates as one block can have threads.
constexpr int kChunk = 1024;
constexpr int kChunkWords = kChunk / kWarp;

// One image's workspace.
struct ChunkOverlaps {
  // Bit i of earlier[w][c]: candidate 32 * w + i comes before c, and if kept would suppress it.
  unsigned earlier[kChunkWords][kChunk];
  // A box kept from an earlier chunk suppresses the candidate. Unset during the first chunk.
  bool hits_kept[kChunk];
};

// The same `size` ranks, from `first` on, in every image.
struct Chunk {
  NmsProblem problem;
  const int64_t* order;     // [images, count]: the box that has each rank
  ChunkOverlaps* overlaps;  // [images]
  int64_t first;
  int size;

  TORCHROI_INLINE int words() const { return int(ceil_div(size, kWarp)); }
  TORCHROI_DEVICE int64_t kept_before(int64_t image) const {
    return first == 0 ? 0 : problem.keep_count[image];
  }
  // The candidate's index among its image's boxes.
  TORCHROI_DEVICE int64_t box_index(int64_t image, int candidate) const {
    return order[image * problem.count + first + candidate];
  }
  TORCHROI_DEVICE bool eligible(int64_t image, int candidate) const {
    return !problem.eligible ||
           problem.eligible[image * problem.count + box_index(image, candidate)];
  }
};

}  // namespace
}  // namespace torchroi
