// Orders boxes by size class and then along a Hilbert curve, so that neighbours in the order are
// likely to overlap the same boxes.
#pragma once

#include "cpu/boxes/box_lanes.h"
#include "cpu/support/sort.h"

namespace torchroi {
namespace {

template <class T>
class SpatialOrder {
 public:
  // `places` is scratch memory as large as the boxes' corners, rounded up to whole vectors.
  SpatialOrder(const void* boxes, const uint32_t* numbers, T threshold, Vec<T>* places)
      : boxes_(boxes), numbers_(numbers), threshold_(threshold), places_(places) {}

  // Sorts entries that index `numbers`. Boxes crowded into one cell, as happens beside a far
  // outlier, are ordered again within their own range.
  void arrange(Entry* order, int64_t count, int depth = 0) {
    constexpr int kDeepest = 12, kCrowd = 4 * kBlock;
    using Words = VecLike<uint32_t, T>;
    const int64_t vectors = ceil_div(count, kLanes<T>);
    Vec<T>* places = places_;
    Vec<T> lows[2], highs[2];
    for (int i = 0; i < 2; ++i) highs[i] = -(lows[i] = splat<Vec<T>>(kInfinity<T>));
    for (int64_t v = 0; v < vectors; ++v) {
      uint32_t numbers[kLanes<T>];
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        numbers[lane] = numbers_[number_of(order[minimum(v * kLanes<T> + lane, count - 1)])];
      }
      const BoxLanes<T> box = gather_boxes<T>(boxes_, numbers, kLanes<T>);
      const Vec<T> place[] = {box.x1 * T(0.25) + box.x2 * T(0.25),
                              box.y1 * T(0.25) + box.y2 * T(0.25), rough_log2(box.x2 - box.x1),
                              rough_log2(box.y2 - box.y1)};
      const auto usable = (box.area > 0) & (box.area < kInfinity<T>);
      std::copy_n(place, 4, places + 4 * v);
      for (int i = 0; i < 2; ++i) {
        lows[i] = choose(usable, minimum(lows[i], place[i]), lows[i]);
        highs[i] = choose(usable, maximum(highs[i], place[i]), highs[i]);
      }
    }
    const int bits = clamp(bit_length(count) / 2, 3, 12);
    T low[4], scale[4], most[4];
    for (int i = 0; i < 2; ++i) {
      low[i] = reduce_lanes<Reduction::Min>(lows[i]);
      const T range = reduce_lanes<Reduction::Max>(highs[i]) - low[i];
      most[i] = T((1 << bits) - 1), scale[i] = most[i] / range;
      // Cores no larger than a leaf hardly loosen its bounds, so those all share the first class.
      const T leaf_side = 2 * range / std::sqrt(T(count) / kBlock);
      const T core_share = (1 - threshold_) / (1 + threshold_);
      low[i + 2] = rough_log2(splat<Vec<T>>(leaf_side / core_share))[0] - kOctavesPerClass;
      most[i + 2] = 7, scale[i + 2] = 1 / kOctavesPerClass;
    }
    for (int64_t v = 0; v < vectors; ++v) {
      Words cells[4];
      for (int i = 0; i < 4; ++i) {
        const Vec<T> cell = (places[4 * v + i] - low[i]) * scale[i];
        const Vec<T> clamped = minimum(when(cell > 0, cell), splat<Vec<T>>(most[i]));
        cells[i] = Words(__builtin_convertvector(clamped, VecLike<int32_t, T>));
      }
      const Words keys = hilbert_index(cells[2], cells[3], 3) << 2 * bits |
                         hilbert_index(cells[0], cells[1], bits);
      Entry* entries = order + v * kLanes<T>;
      for (int lane = 0; lane < minimum<int64_t>(kLanes<T>, count - v * kLanes<T>); ++lane) {
        entries[lane] = make_entry(keys[lane], number_of(entries[lane]));
      }
    }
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
  static constexpr T kOctavesPerClass = 2;

  // A float's bits rise with its logarithm.
  static TORCHROI_INLINE Vec<T> rough_log2(Vec<T> size) {
    constexpr int kDropped = std::numeric_limits<T>::digits - 1 - 8;
    using Words = VecLike<int32_t, T>;
    const Words steps = __builtin_convertvector(IntVec<T>(size) >> kDropped, Words);
    return __builtin_convertvector(steps, Vec<T>) * T(0x1p-8);
  }

  // The curve never jumps, so any run of it has tight bounds. A Z curve's are far looser.
  template <class Words>
  static TORCHROI_INLINE Words hilbert_index(Words x, Words y, int bits) {
    Words index{};
    while (bits-- > 0) {
      const Words right = -(x >> bits & 1), up = -(y >> bits & 1);
      index = index << 2 | ((right & 3) ^ (up & 1));
      // The lower quadrants are mirrored about a diagonal.
      const Words mirror = (x ^ y ^ right) & ~up;
      x ^= mirror, y ^= mirror;
    }
    return index;
  }

  const void* boxes_;
  const uint32_t* numbers_;
  T threshold_;
  Vec<T>* places_;
  Sorter sorter_;
};

}  // namespace
}  // namespace torchroi
