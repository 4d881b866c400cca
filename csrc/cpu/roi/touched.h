// The pixels that some RoIs touch, so that the rest of a map need not be transposed.
#pragma once

#include "cpu/roi/order.h"

namespace torchroi {
namespace {

// They are widened to whole tiles, a vector's worth of pixels each, which transpose fastest.
template <class T>
struct TouchedPixels {
  struct Run {
    int row;
    Span columns;
  };

  std::vector<Run> runs;  // from the top row down
  Span columns;           // holds every run
  int64_t count;          // of pixels in the runs

  // Looks at the rows `within` a map of this width.
  template <class Plan>
  void find(const Plan& plan, Rois rois, Span within, int width, Scratch<int>& scratch) {
    Span rows{0, 0};
    Span tiles{0, 0};
    for (const uint32_t roi : rois) {
      const Footprint& footprint = plan.order.footprint(roi);
      rows = rows.joined(footprint.rows.within(within));
      tiles = tiles.joined(tiles_of(footprint.columns));
    }

    // Each row is a difference array: a RoI adds 1 where its tiles begin, and -1 where they end.
    const int64_t row_length = tiles.size() + 1;
    int* changes = scratch.zeros(rows.size() * row_length);
    const auto change = [&](int y, int tile) -> int& {
      return changes[(y - rows.begin) * row_length + (tile - tiles.begin)];
    };
    for (const uint32_t roi : rois) {
      const Footprint& footprint = plan.order.footprint(roi);
      if (footprint.empty()) continue;
      const Span own = tiles_of(footprint.columns);
      plan.for_each_row(roi, [&](int y) {
        if (!rows.contains(y)) return;
        ++change(y, own.begin);
        --change(y, own.end);
      });
    }

    const auto first_column = [&](int tile) { return minimum(tile * kTileWidth, width); };
    runs.clear();
    columns = {first_column(tiles.begin), first_column(tiles.end)};
    count = 0;
    for (int y = rows.begin; y < rows.end; ++y) {
      int open_rois = 0;
      for (int tile = tiles.begin; tile <= tiles.end; ++tile) {
        if (change(y, tile) == 0) continue;
        if (open_rois == 0) runs.push_back({y, {first_column(tile), 0}});
        open_rois += change(y, tile);
        if (open_rois != 0) continue;
        runs.back().columns.end = first_column(tile);
        count += runs.back().columns.size();
      }
    }
  }

 private:
  static constexpr int kTileWidth = kLanes<T>;

  static Span tiles_of(Span pixels) {
    return {pixels.begin / kTileWidth, int(ceil_div(pixels.end, kTileWidth))};
  }
};

}  // namespace
}  // namespace torchroi
