// Tables of taps in shared memory. A RoI's tile of bins is tabulated in as many steps as its taps
// need: some bins at a time or, if one bin alone is too long, a part of it.
#pragma once

// A bad image index must stop the kernel in release builds too.
#undef NDEBUG
#include <cassert>

#include "cuda/support/storage.cuh"
#include "geometry/binning.h"
#include "geometry/sampling.h"

namespace torchroi {
namespace {

TORCHROI_DEVICE void assert_names_image(int64_t image) {
  assert(image >= 0 &&
         "mask_indices, or the image index of boxes, must be a whole number within the batch");
}

constexpr int kTableBins = kWarp, kTableTaps = 256;

template <class T>
struct AxisTable {
  Span bins;
  int part;
  bool unfinished;  // the bin has another part
  int stride;       // bin i's taps start at i * stride
  int counts[kTableBins];
  Tap<T> taps[kTableTaps];
};

template <class T>
struct TapTables {
  AxisTable<T> y, x;
  // The map's columns that are read: `width` of them from `first_column` on or, if they are far
  // apart, the one that each of `x.taps` names.
  int first_column, width;
  bool sparse;
  bool last;

  TORCHROI_DEVICE bool begins_bins() const { return y.part == 0 && x.part == 0; }
  TORCHROI_DEVICE bool ends_bins() const { return !y.unfinished && !x.unfinished; }

  // A tap of `x`, with its index among the columns that are read.
  TORCHROI_DEVICE Tap<T> cell_tap(int i) const {
    const Tap<T> tap = x.taps[i];
    return {sparse ? i : tap.index - first_column, tap.weight};
  }

  // Moves to the next step, or after the `last` to the first. One warp calls this, and half of it
  // takes each axis.
  template <class Axis>
  TORCHROI_DEVICE void fill(const PlacedRoi<T, Axis>& placed, Span rows, Span columns) {
    constexpr int kHalf = kWarp / 2;
    const bool is_x = lane_index() >= kHalf;
    AxisTable<T>& table = is_x ? x : y;
    const Axis axis = is_x ? placed.x : placed.y;
    const Span tile = is_x ? columns : rows;
    const Cursor at = last ? Cursor{tile.begin, 0} : next(is_x, columns);
    const bool valid = placed.roi.finite && placed.roi.image >= 0;
    const int most = valid ? axis.most_taps() : 0, stride = clamp(most, 1, int(kTableTaps));
    const int part_steps = most > kTableTaps ? kTableTaps / 2 : INT32_MAX;
    // The vote also keeps lanes from overwriting the last step before all have read it.
    const int room = __any_sync(kAllLanes, most > kTableTaps) ? 1 : kTableTaps / stride;
    const int bins = minimum(minimum(room, int(kTableBins)), tile.end - at.bin);
    __syncwarp();

    int low = INT32_MAX, high = -1;
    bool unfinished = false;
    for (int i = lane_index() % kHalf; i < bins; i += kHalf) {
      int count = 0;
      const auto add = [&](int pixel, T weight) {
        table.taps[i * stride + count++] = {pixel, weight};
        low = minimum(low, pixel), high = maximum(high, pixel);
      };
      if (valid) {
        unfinished =
            axis.for_each_tap(at.bin + i, add, {at.part * part_steps, (at.part + 1) * part_steps});
      }
      table.counts[i] = count;
    }
    low = -warp_max(is_x ? -low : -INT32_MAX), high = warp_max(is_x ? high : -1);
    const int span = high < 0 ? 0 : high - low + 1;
    const bool apart = is_x && span > bins * stride;
    for (int i = lane_index() % kHalf; apart && i < bins; i += kHalf) {
      for (int unused = table.counts[i]; unused < stride; ++unused)
        table.taps[i * stride + unused].index = low;
    }
    const bool more = __any_sync(kAllLanes, unfinished || at.bin + bins < tile.end);
    if (lane_index() % kHalf == 0) {
      table.bins = {at.bin, at.bin + bins}, table.stride = stride;
      table.part = at.part, table.unfinished = unfinished;
    }
    if (lane_index() == kHalf)
      first_column = low, width = minimum(span, bins * stride), sparse = apart, last = !more;
    __syncwarp();
  }

 private:
  struct Cursor {
    int bin, part;
  };

  // Parts change before bins, and x before y.
  TORCHROI_DEVICE Cursor next(bool is_x, Span columns) const {
    const AxisTable<T>& own = is_x ? x : y;
    if (x.unfinished) return {own.bins.begin, own.part + is_x};
    if (y.unfinished) return {own.bins.begin, is_x ? 0 : y.part + 1};
    if (x.bins.end < columns.end) return {is_x ? x.bins.end : y.bins.begin, 0};
    return {is_x ? columns.begin : y.bins.end, 0};
  }
};

}  // namespace
}  // namespace torchroi
