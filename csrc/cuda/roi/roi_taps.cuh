// Forward pooling's tables of taps. A tap is a bin's weight on one row or one column of the map.
//
// One warp works the taps out and leaves them in shared memory for the whole block. Its first half
// takes the y axis and its second half the x axis, with a lane for each bin.
//
// The tables hold one page of a tile at a time: as many of its bin rows and bin columns as have
// room. Most tiles are a single page. A bin with more taps than a table holds is cut into parts,
// and then a page is one part of one bin.
#pragma once

#include "cuda/support/warp.cuh"
#include "geometry/roi.h"

namespace torchroi {
namespace {

// The most bins and taps that a page has along one axis.
constexpr int kPageBins = kWarp;
constexpr int kPageTaps = 256;

template <class T>
struct AxisTaps {
  Span bins;
  int part;         // 0 unless the bin is cut into parts
  bool unfinished;  // the bin has another part
  int stride;       // the page's bin i has counts[i] taps, from taps[i * stride] on
  int counts[kPageBins];
  Tap<T> taps[kPageTaps];
};

template <class T>
struct TapPage {
  AxisTaps<T> y, x;
  // The page reads `width` columns of the map. Usually they are those from `first_column` on. If
  // the taps lie so far apart that this would be wasteful, the page is `sparse`, and has one column
  // for each entry of `x.taps`.
  int first_column;
  int width;
  bool sparse;
  bool last;  // of the tile

  TORCHROI_DEVICE bool begins_bins() const { return y.part == 0 && x.part == 0; }
  TORCHROI_DEVICE bool ends_bins() const { return !y.unfinished && !x.unfinished; }

  // Where on the map the page's column number `column` is.
  TORCHROI_DEVICE int map_column(int column) const {
    return sparse ? x.taps[column].index : first_column + column;
  }

  // x.taps[i], with its column numbered within the page.
  TORCHROI_DEVICE Tap<T> column_tap(int i) const {
    const Tap<T> tap = x.taps[i];
    return {sparse ? i : tap.index - first_column, tap.weight};
  }

  // Makes the next `turn` go to a tile's first page.
  TORCHROI_DEVICE void rewind() { last = true; }

  // Fills the tables with the next page of the tile `rows` by `columns`. One whole warp calls this.
  template <class Axis>
  TORCHROI_DEVICE void turn(const PlacedRoi<T, Axis>& placed, Span rows, Span columns) {
    const bool is_x = lane_index() >= kHalfWarp;
    AxisTaps<T>& table = is_x ? x : y;
    const Axis axis = is_x ? placed.x : placed.y;
    const Span tile = is_x ? columns : rows;
    const Start start = last ? Start{tile.begin, 0} : next_start(is_x, columns);

    // How many bins have room. A step of `for_each_tap` gives at most two taps.
    const bool valid = placed.roi.finite && placed.roi.image >= 0;
    const int most_taps = valid ? axis.most_taps() : 0;
    const int stride = clamp(most_taps, 1, int(kPageTaps));
    const bool in_parts = most_taps > kPageTaps;
    const int steps_in_part = in_parts ? kPageTaps / 2 : INT32_MAX;
    const int room = __any_sync(kAllLanes, in_parts) ? 1 : kPageTaps / stride;
    const int bins = minimum(minimum(room, int(kPageBins)), tile.end - start.bin);
    // Every lane has now read what it needs of the old page.
    __syncwarp();

    int lowest = INT32_MAX;
    int highest = -1;
    bool unfinished = false;
    for (int i = lane_index() % kHalfWarp; i < bins; i += kHalfWarp) {
      int count = 0;
      const auto append = [&](int pixel, T weight) {
        table.taps[i * stride + count++] = {pixel, weight};
        lowest = minimum(lowest, pixel);
        highest = maximum(highest, pixel);
      };
      if (valid) {
        const Span steps{start.part * steps_in_part, (start.part + 1) * steps_in_part};
        unfinished = axis.for_each_tap(start.bin + i, append, steps);
      }
      table.counts[i] = count;
    }

    // Which columns to read. In a sparse page even unused entries are read, so each needs a column.
    const int leftmost = warp_min(is_x ? lowest : INT32_MAX);
    const int rightmost = warp_max(is_x ? highest : -1);
    const int extent = rightmost < 0 ? 0 : rightmost - leftmost + 1;
    const bool far_apart = is_x && extent > bins * stride;
    for (int i = lane_index() % kHalfWarp; far_apart && i < bins; i += kHalfWarp) {
      for (int unused = table.counts[i]; unused < stride; ++unused) {
        table.taps[i * stride + unused].index = leftmost;
      }
    }

    const bool more = __any_sync(kAllLanes, unfinished || start.bin + bins < tile.end);
    if (lane_index() % kHalfWarp == 0) {
      table.bins = {start.bin, start.bin + bins};
      table.stride = stride;
      table.part = start.part;
      table.unfinished = unfinished;
    }
    if (lane_index() == kHalfWarp) {
      first_column = leftmost;
      width = minimum(extent, bins * stride);
      sparse = far_apart;
      last = !more;
    }
    __syncwarp();
  }

 private:
  struct Start {
    int bin, part;
  };

  // Where the next page starts along this lane's axis. Pages count like an odometer: parts along x
  // change fastest, then parts along y, then bin columns, then bin rows.
  TORCHROI_DEVICE Start next_start(bool is_x, Span columns) const {
    const AxisTaps<T>& own = is_x ? x : y;
    if (x.unfinished) return {own.bins.begin, own.part + is_x};
    if (y.unfinished) return {own.bins.begin, is_x ? 0 : y.part + 1};
    if (x.bins.end < columns.end) return {is_x ? x.bins.end : y.bins.begin, 0};
    return {is_x ? columns.begin : y.bins.end, 0};
  }
};

}  // namespace
}  // namespace torchroi
