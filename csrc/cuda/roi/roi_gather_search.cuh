// How a block of backward pooling finds the RoIs that reach its tile. Start with roi_gather.cuh.
//
// A first kernel, with a thread for each RoI, notes where each one lies. Every block then tests
// those notes against its tile, a thread taking a few RoIs. To skip most of them, RoIs are grouped
// in strips of 32, whose range of images is noted too: RoIs usually come image by image.
#pragma once

#include "cuda/roi/roi_checks.cuh"
#include "cuda/roi/roi_gather_tile.cuh"
#include "geometry/binning.h"
#include "geometry/sampling.h"

namespace torchroi {
namespace {

// Holds every pixel that a RoI reads. It is aligned so that one instruction loads it.
struct alignas(16) Reach {
  Span rows, columns;
};

// One number for an image and a level.
TORCHROI_DEVICE int plane_number(int image, int level) {
  return image * kMaxLevels + level;
}

template <class Axis>
struct RoiNotes {
  int* planes;         // [roi_count]
  Reach* reaches;      // [roi_count]
  Axis* axes;          // [roi_count, 2], y first; so that no tile places a RoI again
  Span* strip_images;  // [ceil(roi_count / kWarp)]

  static RoiNotes allocate(int64_t roi_count, Runtime& runtime) {
    return {runtime.allocate<int>(roi_count), runtime.allocate<Reach>(roi_count),
            runtime.allocate<Axis>(2 * roi_count),
            runtime.allocate<Span>(ceil_div(roi_count, kWarp))};
  }
};

template <class T, class Problem, class Axis>
struct NoteRois {
  static constexpr int kThreads = 2 * kWarp;
  using Shared = NoSharedMemory;
  Problem problem;
  RoiNotes<Axis> notes;

  TORCHROI_DEVICE void operator()(int64_t block, Shared&) const {
    const int64_t roi = block * kThreads + thread_index();
    // Lanes past the end repeat the last RoI, because the whole warp must find its range of images.
    const auto placed = place_roi<T>(problem, minimum(roi, problem.roi_count - 1));
    const Footprint footprint = placed.footprint();
    assert_names_image(footprint.image);
    const int image = int(footprint.image);
    const Span images{warp_min(image), warp_max(image) + 1};
    if (roi >= problem.roi_count) return;
    notes.planes[roi] = plane_number(image, footprint.level);
    notes.reaches[roi] = {footprint.rows, footprint.columns};
    notes.axes[2 * roi] = placed.y;
    notes.axes[2 * roi + 1] = placed.x;
    if (lane_index() == 0) notes.strip_images[roi / kWarp] = images;
  }
};

// One search covers 32 strips, so that a warp can rule strips out with a lane for each.
constexpr int kSearchedRois = kWarp * kWarp;

// What one search found, in shared memory, for a block of `Warps` warps.
template <int Warps>
struct FoundRois {
  int count;
  int counts_by_warp[Warps];
  uint16_t offsets[kSearchedRois];  // from the search's first RoI, in rising order

  // Lists those of the kSearchedRois from `first` on that reach the tile, and says if any do. The
  // whole block calls this.
  template <class Axis>
  TORCHROI_DEVICE bool search(const RoiNotes<Axis>& notes, int first, int64_t roi_count,
                              const GatherTile& tile) {
    constexpr int kStripsInWarp = kWarp / Warps;
    const int searched = int(minimum<int64_t>(kSearchedRois, roi_count - first));
    // Every warp gets the same answer here, so they all return together.
    const unsigned open_strips = __ballot_sync(
        kAllLanes, lane_index() * kWarp < searched &&
                       notes.strip_images[first / kWarp + lane_index()].contains(tile.image));
    if (open_strips == 0) return false;

    // Each warp tests a few consecutive strips, with a lane for each RoI.
    const int first_strip = warp_index() * kStripsInWarp;
    bool hits[kStripsInWarp];
#pragma unroll
    for (int i = 0; i < kStripsInWarp; ++i) {
      const int offset = (first_strip + i) * kWarp + lane_index();
      const bool tested = (open_strips >> (first_strip + i) & 1) && offset < searched;
      const int plane = tested ? notes.planes[first + offset] : -1;
      const Reach reach = tested ? notes.reaches[first + offset] : Reach{};
      hits[i] = (plane == plane_number(tile.image, tile.level)) & reach.rows.overlaps(tile.rows) &
                reach.columns.overlaps(tile.columns);
    }
    unsigned ballots[kStripsInWarp];
    int own_count = 0;
#pragma unroll
    for (int i = 0; i < kStripsInWarp; ++i) {
      ballots[i] = __ballot_sync(kAllLanes, hits[i]);
      own_count += __popc(ballots[i]);
    }
    if (lane_index() == 0) counts_by_warp[warp_index()] = own_count;
    __syncthreads();

    // A hit's place in the list is the number of hits before it.
    int total = 0;
    int place = 0;
#pragma unroll
    for (int warp = 0; warp < Warps; ++warp) {
      if (warp == warp_index()) place = total;
      total += counts_by_warp[warp];
    }
#pragma unroll
    for (int i = 0; i < kStripsInWarp; ++i) {
      const int offset = (first_strip + i) * kWarp + lane_index();
      if (hits[i]) offsets[place + votes_before_lane(ballots[i])] = uint16_t(offset);
      place += __popc(ballots[i]);
    }
    if (thread_index() == 0) count = total;
    __syncthreads();
    return total > 0;
  }
};

}  // namespace
}  // namespace torchroi
