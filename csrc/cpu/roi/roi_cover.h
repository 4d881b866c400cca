// The pixels that some RoIs touch, so that the rest of a map need not be transposed.
#pragma once

#include "cpu/roi/roi_layout.h"

namespace torchroi {
namespace {

// Runs are made of whole tiles, which transpose fastest, and come in order of rows.
template <class T>
struct Cover {
  struct Run {
    int row;
    Span columns;
  };
  std::vector<Run> runs;
  Span columns;
  int64_t pixels;

  // `plan` has a RoiLayout `layout`, and `for_each_row(roi, visitor)` for the rows that a RoI
  // touches.
  template <class Plan>
  void find(const Plan& plan, const uint32_t* rois, int64_t count, Span within, int width,
            Scratch<int>& scratch) {
    constexpr int kTile = kLanes<T>;
    Span rows{0, 0}, reach{0, 0};
    for (int64_t i = 0; i < count; ++i) {
      const Footprint& footprint = plan.layout.footprints[rois[i]];
      rows = rows.joined(footprint.rows.within(within)), reach = reach.joined(footprint.columns);
    }
    const int first_tile = reach.begin / kTile,
              tiles = int(ceil_div(reach.end, kTile)) - first_tile;
    const auto pixel = [&](int tile) { return minimum((first_tile + tile) * kTile, width); };
    runs.clear(), columns = {pixel(0), pixel(tiles)}, pixels = 0;
    // In each of its rows a RoI adds 1 where its tiles begin, and -1 where they end.
    int* steps = scratch.zeros(int64_t(rows.size()) * (tiles + 1));
    const auto steps_of = [&](int y) { return steps + int64_t(y - rows.begin) * (tiles + 1); };
    for (int64_t i = 0; i < count; ++i) {
      const Footprint& footprint = plan.layout.footprints[rois[i]];
      if (footprint.empty()) continue;
      const int from = footprint.columns.begin / kTile - first_tile;
      const int to = int(ceil_div(footprint.columns.end, kTile)) - first_tile;
      plan.for_each_row(rois[i], [&](int y) {
        if (rows.contains(y)) ++steps_of(y)[from], --steps_of(y)[to];
      });
    }
    for (int y = rows.begin; y < rows.end; ++y) {
      for (int tile = 0, depth = 0; tile <= tiles; ++tile) {
        const int step = steps_of(y)[tile];
        if (step == 0) continue;
        if (depth == 0) runs.push_back({y, {pixel(tile), 0}});
        if ((depth += step) != 0) continue;
        runs.back().columns.end = pixel(tile);
        pixels += runs.back().columns.size();
      }
    }
  }
};

}  // namespace
}  // namespace torchroi
