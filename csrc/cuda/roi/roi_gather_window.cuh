// How backward pooling reads the gradient for a window of bins. Start with roi_gather.cuh.
#pragma once

#include "cuda/roi/roi_gather_tile.cuh"

namespace torchroi {
namespace {

// Up to 16 by 16 of one RoI's bins. The warp that prepares a window gives lanes 0 to 15 a bin row
// each and lanes 16 to 31 a bin column each, so one ballot has a bit for every row and column.
struct Window {
  static constexpr int kSide = kHalfWarp;
  int roi;
  int first_row;
  int first_column;

  static TORCHROI_DEVICE bool lane_has_row() { return lane_index() < kSide; }
  // The lane's bin row or bin column, within the RoI.
  TORCHROI_DEVICE int lanes_bin() const {
    return (lane_has_row() ? first_row : first_column) + lane_index() % kSide;
  }
  static TORCHROI_DEVICE unsigned rows_in(unsigned ballot) { return ballot % (1u << kSide); }
  static TORCHROI_DEVICE unsigned columns_in(unsigned ballot) { return ballot >> kSide; }
};

// A pooled tensor, from a window's first bin and a tile's first channel on. This is kept in shared
// memory, or the compiler would hold each lane's offsets for each storage type in registers.
struct WindowView {
  void* data;
  DType dtype;
  int64_t channel_stride, row_stride, column_stride;

  static TORCHROI_DEVICE WindowView of(const RoiProblem& problem, const Pooled& pooled,
                                       const GatherTile& tile, const Window& window) {
    const int64_t row_stride = problem.bin_columns * pooled.bin_stride;
    const int64_t offset = window.roi * pooled.roi_stride +
                           tile.first_channel * pooled.channel_stride +
                           window.first_row * row_stride + window.first_column * pooled.bin_stride;
    return {advance(pooled.data, pooled.dtype, offset), pooled.dtype, pooled.channel_stride,
            row_stride, pooled.bin_stride};
  }
};

// A warp stages gradients in shared memory, eight neighbouring bins of a row at a time. Each lane
// loads a quarter of the tile's channels for one of the eight slots, so that loads coalesce:
//
//     lane       0 1 ... 7   8 9 ... 15   16 ... 23   24 ... 31
//     slot       0 1 ... 7   0 1 ...  7    0 ...  7    0 ...  7
//     channels   0 to 7      8 to 15      16 to 23    24 to 31     (in float32)
constexpr int kSlots = 8;
template <class T>
constexpr int kLaneChannels = kTileChannels<T> * kSlots / kWarp;

TORCHROI_DEVICE unsigned lanes_slot() {
  return lane_index() % kSlots;
}
template <class T>
TORCHROI_DEVICE unsigned lanes_first_channel() {
  return lane_index() / kSlots * kLaneChannels<T>;
}

// Of a bit for each of a window's bin columns, those for the slots from `first_column` on.
TORCHROI_DEVICE unsigned slots_in(unsigned columns, int first_column) {
  return (columns >> first_column) % (1u << kSlots);
}

// Channels from `count` on read as zero.
template <int Count, class S>
TORCHROI_DEVICE void load_channels(const S* source, int64_t stride, int count, S (&values)[Count]) {
  if (count >= Count) {
#pragma unroll
    for (int c = 0; c < Count; ++c, source += stride) values[c] = *source;
  } else {
#pragma unroll
    for (int c = 0; c < Count; ++c, source += stride) values[c] = c < count ? *source : S{};
  }
}

}  // namespace
}  // namespace torchroi
