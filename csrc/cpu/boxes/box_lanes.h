// Boxes in vectors, one in each lane: a vector of x1, a vector of y1, and so on.
#pragma once

#include "cpu/support/storage.h"
#include "geometry/iou.h"

namespace torchroi {
namespace {

template <class T>
using BoxLanes = Box<Vec<T>>;

template <class T>
TORCHROI_INLINE BoxLanes<T> in_every_lane(const Box<T>& box) {
  using V = Vec<T>;
  return {splat<V>(box.x1), splat<V>(box.y1),   splat<V>(box.x2),
          splat<V>(box.y2), splat<V>(box.area), splat<V>(box.angle)};
}

template <class T>
TORCHROI_INLINE Box<T> box_in_lane(const BoxLanes<T>& lanes, int lane) {
  return {lanes.x1[lane], lanes.y1[lane],   lanes.x2[lane],
          lanes.y2[lane], lanes.area[lane], lanes.angle[lane]};
}

// Lanes from `count` on hold an empty box at the origin.
template <class T>
TORCHROI_INLINE BoxLanes<T> load_boxes(const void* boxes, int64_t first, int64_t count,
                                       IouKind kind = IouKind::Plain) {
  const T* corners = static_cast<const T*>(boxes) + 4 * first;
  Vec<T> parts[4];
  TORCHROI_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int64_t left = 4 * count - i * kLanes<T>;
    parts[i] = left > 0 ? load<T>(corners + i * kLanes<T>, left) : Vec<T>{};
  }
  // Two rounds of taking every other lane separate the four coordinates.
  using Even = Unzip<1, 0>;
  using Odd = Unzip<1, 1>;
  const Vec<T> xs[] = {shuffle<Even>(parts[0], parts[1]), shuffle<Even>(parts[2], parts[3])};
  const Vec<T> ys[] = {shuffle<Odd>(parts[0], parts[1]), shuffle<Odd>(parts[2], parts[3])};
  return make_box(shuffle<Even>(xs[0], xs[1]), shuffle<Even>(ys[0], ys[1]),
                  shuffle<Odd>(xs[0], xs[1]), shuffle<Odd>(ys[0], ys[1]), kind);
}

template <class T>
TORCHROI_INLINE void store_boxes(void* boxes, int64_t first, int64_t count,
                                 const BoxLanes<T>& lanes) {
  using Low = Zip<kLanes<T>, 0>;
  using High = Zip<kLanes<T>, 1>;
  const Vec<T> xs[] = {shuffle<Low>(lanes.x1, lanes.x2), shuffle<High>(lanes.x1, lanes.x2)};
  const Vec<T> ys[] = {shuffle<Low>(lanes.y1, lanes.y2), shuffle<High>(lanes.y1, lanes.y2)};
  const Vec<T> parts[] = {shuffle<Low>(xs[0], ys[0]), shuffle<High>(xs[0], ys[0]),
                          shuffle<Low>(xs[1], ys[1]), shuffle<High>(xs[1], ys[1])};
  T* corners = static_cast<T*>(boxes) + 4 * first;
  TORCHROI_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int64_t left = 4 * count - i * kLanes<T>;
    if (left > 0) store<T>(corners + i * kLanes<T>, parts[i], left);
  }
}

// Lane i holds box `indices[i]`. Lanes from `count` on repeat the first.
template <class T, class Index>
TORCHROI_INLINE BoxLanes<T> gather_boxes(const void* boxes, const Index* indices, int64_t count) {
  T corners[kLanes<T>][4];
  TORCHROI_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    const int64_t index = uint32_t(indices[lane < count ? lane : 0]);
    memcpy(corners[lane], static_cast<const T*>(boxes) + 4 * index, sizeof(corners[lane]));
  }
  return load_boxes<T>(corners, 0, kLanes<T>);
}

constexpr int kBlockBoxes = 16;

// The same number of boxes for every instruction set, so that a uint16_t has a bit for each.
template <class T>
struct BoxBlock {
  static constexpr int kVectors = kBlockBoxes / kLanes<T>;
  Vec<T> x1[kVectors], y1[kVectors], x2[kVectors], y2[kVectors];

  template <class Index>
  TORCHROI_INLINE void gather(const void* boxes, const Index* indices, int64_t count) {
    for (int i = 0; i < kVectors; ++i) {
      const int skipped = i * kLanes<T> < count ? i * kLanes<T> : 0;
      const BoxLanes<T> lanes = gather_boxes<T>(boxes, indices + skipped, count - skipped);
      x1[i] = lanes.x1;
      y1[i] = lanes.y1;
      x2[i] = lanes.x2;
      y2[i] = lanes.y2;
    }
  }
  TORCHROI_INLINE BoxLanes<T> lanes(int i) const { return make_box(x1[i], y1[i], x2[i], y2[i]); }
  // A bit for each box that `box` would suppress.
  TORCHROI_INLINE unsigned overlapping(const BoxLanes<T>& box, Vec<T> threshold) const {
    unsigned bits = 0;
    TORCHROI_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      bits |= lanes_above(plain_iou(box, lanes(i)), threshold) << i * kLanes<T>;
    }
    return bits;
  }
};

// A bit for each of a block's first `count` boxes.
TORCHROI_INLINE unsigned first_bits(int64_t count) {
  return (1u << minimum<int64_t>(count, kBlockBoxes)) - 1;
}

}  // namespace
}  // namespace torchroi
