// Orders boxes so that neighbours are likely to overlap the same boxes, which keeps a BoxTree's
// bounds tight. The order affects only speed.
//
// A box's sort key is its size class, then the position of its centre along a Hilbert curve over a
// grid. Size comes first because one large box would loosen the bounds of a leaf of small ones.
#pragma once

#include "cpu/boxes/box_lanes.h"
#include "cpu/support/sort.h"

namespace torchroi {
namespace {

template <class T>
class SpatialOrder {
 public:
  // `places` is scratch memory as large as the boxes' corners, rounded up to whole vectors.
  SpatialOrder(const void* boxes, const uint32_t* indices, T threshold, Vec<T>* places)
      : boxes_(boxes), indices_(indices), threshold_(threshold), places_(places) {}

  // Sorts entries that index `indices`. Boxes crowded into one cell, as happens beside a far
  // outlier, are ordered again within their own range.
  void arrange(Entry* order, int64_t count, int depth = 0) {
    const Ranges ranges = find_places(order, count);
    // The grid has about as many cells as there are boxes.
    const int grid_bits = clamp(bit_length(count) / 2, kFewestGridBits, kMostGridBits);
    assign_keys(order, count, ranges, grid_bits);
    sorter_.sort(order, count);
    if (depth == kDeepest || key_of(order[0]) == key_of(order[count - 1])) return;
    for (int64_t begin = 0; begin + kCrowd < count; ++begin) {
      const uint32_t key = key_of(order[begin]);
      if (key_of(order[begin + kCrowd]) != key) continue;
      int64_t end = begin + kCrowd;
      while (end < count && key_of(order[end]) == key) ++end;
      arrange(order + begin, end - begin, depth + 1);
      begin = end - 1;
    }
  }

 private:
  using Words = VecLike<uint32_t, T>;

  static constexpr int kDeepest = 12;
  static constexpr int kCrowd = 4 * kBlockBoxes;  // more boxes than this in a cell are a crowd
  static constexpr int kFewestGridBits = 3;       // on each axis
  static constexpr int kMostGridBits = 12;
  static constexpr int kClassBits = 3;  // for the width, and as many for the height
  static constexpr T kOctavesPerClass = 2;

  // Of the halved centres, on x and y.
  struct Ranges {
    T low[2], length[2];
  };

  // A box's place is four numbers: its centre, halved so that differences cannot overflow, and the
  // logarithms of its sides.
  TORCHROI_INLINE Ranges find_places(const Entry* order, int64_t count) {
    Vec<T>* places = places_;
    Vec<T> lows[] = {splat<Vec<T>>(kInfinity<T>), splat<Vec<T>>(kInfinity<T>)};
    Vec<T> highs[] = {-lows[0], -lows[1]};
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      uint32_t indices[kLanes<T>];
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        indices[lane] = indices_[index_of(order[minimum(first + lane, count - 1)])];
      }
      const BoxLanes<T> box = gather_boxes<T>(boxes_, indices, kLanes<T>);
      const Vec<T> place[] = {box.x1 * T(0.25) + box.x2 * T(0.25),
                              box.y1 * T(0.25) + box.y2 * T(0.25), rough_log2(box.x2 - box.x1),
                              rough_log2(box.y2 - box.y1)};
      for (const Vec<T>& value : place) *places++ = value;
      const auto usable = (box.area > 0) & (box.area < kInfinity<T>);
      for (int axis = 0; axis < 2; ++axis) {
        lows[axis] = choose(usable, minimum(lows[axis], place[axis]), lows[axis]);
        highs[axis] = choose(usable, maximum(highs[axis], place[axis]), highs[axis]);
      }
    }
    Ranges ranges;
    for (int axis = 0; axis < 2; ++axis) {
      ranges.low[axis] = reduce_lanes<Reduction::Min>(lows[axis]);
      ranges.length[axis] = reduce_lanes<Reduction::Max>(highs[axis]) - ranges.low[axis];
    }
    return ranges;
  }

  // Maps one number of a place to a cell from 0 to `last`. NaN goes to 0.
  struct Quantizer {
    T low, scale, last;

    TORCHROI_INLINE Words operator()(Vec<T> value) const {
      const Vec<T> cell = (value - low) * scale;
      const Vec<T> clamped = minimum(when(cell > 0, cell), splat<Vec<T>>(last));
      return Words(__builtin_convertvector(clamped, VecLike<int32_t, T>));
    }
  };

  TORCHROI_INLINE void assign_keys(Entry* order, int64_t count, const Ranges& ranges,
                                   int grid_bits) const {
    const T last_cell = T((1 << grid_bits) - 1);
    const T core_share = (1 - threshold_) / (1 + threshold_);
    Quantizer centre[2];
    Quantizer side[2];
    for (int axis = 0; axis < 2; ++axis) {
      centre[axis] = {ranges.low[axis], last_cell / ranges.length[axis], last_cell};
      // Cores no larger than a leaf hardly loosen its bounds, so those all share the first class.
      const T leaf_side = 2 * ranges.length[axis] / std::sqrt(T(count) / kBlockBoxes);
      const T second_class = rough_log2(splat<Vec<T>>(leaf_side / core_share))[0];
      side[axis] = {second_class - kOctavesPerClass, 1 / kOctavesPerClass, (1 << kClassBits) - 1};
    }
    const Vec<T>* place = places_;
    for (int64_t first = 0; first < count; first += kLanes<T>, place += 4) {
      const Words size_class = hilbert_index(side[0](place[2]), side[1](place[3]), kClassBits);
      const Words cell = hilbert_index(centre[0](place[0]), centre[1](place[1]), grid_bits);
      const Words keys = size_class << 2 * grid_bits | cell;
      for (int lane = 0; lane < minimum<int64_t>(kLanes<T>, count - first); ++lane) {
        order[first + lane] = make_entry(keys[lane], index_of(order[first + lane]));
      }
    }
  }

  // A float's bits rise with its logarithm.
  static TORCHROI_INLINE Vec<T> rough_log2(Vec<T> size) {
    constexpr int kDropped = std::numeric_limits<T>::digits - 1 - 8;
    const auto steps = __builtin_convertvector(IntVec<T>(size) >> kDropped, VecLike<int32_t, T>);
    return __builtin_convertvector(steps, Vec<T>) * T(0x1p-8);
  }

  // The curve never jumps, so any run of it has tight bounds. A Z curve's are far looser.
  static TORCHROI_INLINE Words hilbert_index(Words x, Words y, int bits) {
    Words index{};
    while (bits-- > 0) {
      const Words right = -(x >> bits & 1);
      const Words up = -(y >> bits & 1);
      index = index << 2 | ((right & 3) ^ (up & 1));
      // The lower quadrants are mirrored about a diagonal.
      const Words mirror = (x ^ y ^ right) & ~up;
      x ^= mirror;
      y ^= mirror;
    }
    return index;
  }

  const void* boxes_;
  const uint32_t* indices_;
  T threshold_;
  Vec<T>* places_;
  Sorter sorter_;
};

}  // namespace
}  // namespace torchroi
