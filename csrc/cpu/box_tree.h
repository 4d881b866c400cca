// Note [Finding overlaps without trying every pair]
// If two boxes have an IoU above t, then so have their extents on each axis. It follows that their
// cores meet, a core being a box with t / (1 + t) of its size cut from every side, and that each is
// at least t times as wide and as tall as the other. That makes four intervals which must overlap.
// A tree bounds these intervals, and only prunes: every decision is the exact IoU test's. Lowering
// t by 1e-4 covers rounding, and boxes whose areas could underflow use t = 0.
#pragma once

#include "box_lanes.h"
#include "sort.h"

namespace torchroi {
namespace {

constexpr int kBlock = 16;

// Sixteen boxes.
template <class T>
struct BoxBlock {
  static constexpr int kVectors = kBlock / kLanes<T>;
  Vec<T> x1[kVectors], y1[kVectors], x2[kVectors], y2[kVectors];

  template <class Index>
  TORCHROI_INLINE void gather(const void* boxes, const Index* indices, int64_t count) {
    for (int i = 0; i < kVectors; ++i) {
      const int skipped = i * kLanes<T> < count ? i * kLanes<T> : 0;
      const BoxLanes<T> lanes = gather_boxes<T>(boxes, indices + skipped, count - skipped);
      x1[i] = lanes.x1, y1[i] = lanes.y1, x2[i] = lanes.x2, y2[i] = lanes.y2;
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

TORCHROI_INLINE unsigned first_bits(int64_t count) {
  return (1u << minimum<int64_t>(count, kBlock)) - 1;
}

template <class T>
class BoxTree {
 public:
  // Runs NMS over the boxes `ranked[0..count)`, and moves at most `limit` survivors to the front.
  // `blocks` is scratch memory with room for them all.
  int64_t suppress(const void* boxes, uint32_t* ranked, int64_t count, T threshold, int64_t limit,
                   BoxBlock<T>* blocks) {
    boxes_ = boxes, threshold_ = threshold, leaves_ = blocks;
    build(ranked, count);
    int64_t kept = 0;
    for (int64_t next = 0; next < count && kept < limit;) {
      uint32_t numbers[kBatch] = {}, slots[kBatch];
      int size = 0;
      for (; next < count && size < kBatch; ++next) {
        numbers[size] = ranked[next], slots[size] = slots_[next];
        size += is_alive(slots[size]);
      }
      settle(numbers, slots, size);
      for (int i = 0; i < size && kept < limit; ++i) {
        ranked[kept] = numbers[i];
        kept += is_alive(slots[i]);
      }
    }
    return kept;
  }

 private:
  static constexpr int kVectors = BoxBlock<T>::kVectors;
  static constexpr int kBounds = 8;
  // A visit packs a query's number above a node's.
  static constexpr int kNodeBits = 26, kBatch = 64;
  static constexpr uint32_t kNodeMask = (1u << kNodeBits) - 1;

  // The four intervals' starts, then their negated ends, so that every bound is a minimum.
  struct Bounds {
    Vec<T> of[kBounds];
  };
  struct Node {
    Bounds children[kVectors];
  };
  struct Queries {
    T limits[kBounds][kBatch];
    T x1[kBatch], y1[kBatch], x2[kBatch], y2[kBatch], area[kBatch];

    TORCHROI_INLINE Box<T> box(size_t i) const { return {x1[i], y1[i], x2[i], y2[i], area[i], 0}; }
  };
  struct Level {
    Scratch<Node> nodes;
    Scratch<uint16_t> alive;  // for each node, the children that hold an unsuppressed box
    int64_t size;
  };

  TORCHROI_INLINE Bounds bounds_of(const BoxLanes<T>& box) const {
    const Vec<T> width = box.x2 - box.x1, height = box.y2 - box.y1;
    const T lowered = maximum(threshold_ - T(1e-4), T(0));
    const auto normal = box.area > T(1e-30);
    const Vec<T> share = when(normal, splat<Vec<T>>(lowered));
    const Vec<T> cut = when(normal, splat<Vec<T>>(lowered / (1 + lowered)));
    Bounds bounds{{box.x1 + cut * width, box.y1 + cut * height, share * width, share * height,
                   cut * width - box.x2, cut * height - box.y2, -width, -height}};
    const auto can_overlap = (width > 0) & (box.area > 0) & (box.area < kInfinity<T>);
    for (Vec<T>& bound : bounds.of) bound = choose(can_overlap, bound, splat<Vec<T>>(kInfinity<T>));
    return bounds;
  }

  void build(const uint32_t* ranked, int64_t count) {
    Entry* order = order_.reserve(count);
    for (int64_t rank = 0; rank < count; ++rank) order[rank] = rank;
    arrange(ranked, order, count, 0);
    slots_.reserve(count);
    const int64_t leaves = ceil_div(count, kBlock);

    start_level(0, count);
    start_level(1, leaves);
    for (int64_t leaf = 0; leaf < leaves; ++leaf) {
      uint32_t numbers[kBlock] = {};
      const int size = int(minimum<int64_t>(kBlock, count - leaf * kBlock));
      for (int i = 0; i < size; ++i) {
        const uint32_t slot = uint32_t(leaf * kBlock + i), rank = number_of(order[slot]);
        numbers[i] = ranked[rank], slots_[rank] = slot;
      }
      leaves_[leaf].gather(boxes_, numbers, size);
      Node members;
      for (int i = 0; i < kVectors; ++i) members.children[i] = bounds_of(leaves_[leaf].lanes(i));
      enclose(members, levels_[1], leaf);
    }
    for (top_ = 1; levels_[top_].size > 1; ++top_) {
      start_level(top_ + 1, levels_[top_].size);
      for (int64_t node = 0; node < levels_[top_].size; ++node) {
        enclose(levels_[top_].nodes[node], levels_[top_ + 1], node);
      }
    }
  }

  void start_level(int depth, int64_t children) {
    Level& level = levels_[depth];
    level.size = ceil_div(children, kBlock);
    level.alive.reserve(level.size);
    for (int64_t i = 0; i < level.size; ++i) level.alive[i] = first_bits(children - i * kBlock);
    if (depth == 0) return;
    for (Bounds& spare : level.nodes.reserve(level.size)[level.size - 1].children) {
      for (Vec<T>& bound : spare.of) bound = splat<Vec<T>>(kInfinity<T>);
    }
  }

  static TORCHROI_INLINE void enclose(const Node& members, Level& parents, int64_t child) {
    Bounds& target = parents.nodes[child / kBlock].children[child % kBlock / kLanes<T>];
    for (int bound = 0; bound < kBounds; ++bound) {
      Vec<T> lowest = members.children[0].of[bound];
      for (int i = 1; i < kVectors; ++i) lowest = minimum(lowest, members.children[i].of[bound]);
      const T value = reduce_lanes<Reduction::Min>(lowest);
      memcpy(reinterpret_cast<T*>(&target.of[bound]) + child % kLanes<T>, &value, sizeof(T));
    }
  }

  // Orders boxes by size class and then along a Hilbert curve. Boxes crowded into one cell, as
  // happens beside a far outlier, are ordered again within their own range.
  void arrange(const uint32_t* ranked, Entry* order, int64_t count, int depth) {
    constexpr int kDeepest = 12, kCrowd = 4 * kBlock;
    using Words = VecLike<uint32_t, T>;
    const int64_t vectors = ceil_div(count, kLanes<T>);
    Vec<T>* places = reinterpret_cast<Vec<T>*>(leaves_);  // which are filled only later
    Vec<T> lows[2], highs[2];
    for (int i = 0; i < 2; ++i) highs[i] = -(lows[i] = splat<Vec<T>>(kInfinity<T>));
    for (int64_t v = 0; v < vectors; ++v) {
      uint32_t numbers[kLanes<T>];
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        numbers[lane] = ranked[number_of(order[minimum(v * kLanes<T> + lane, count - 1)])];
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
      arrange(ranked, order + begin, end - begin, depth + 1);
      begin = end - 1;
    }
  }

  static constexpr T kOctavesPerClass = 2;

  // A float's bits rise with its logarithm.
  static TORCHROI_INLINE Vec<T> rough_log2(Vec<T> size) {
    constexpr int kDropped = std::numeric_limits<T>::digits - 1 - 8;
    using Words = VecLike<int32_t, T>;
    const Words steps = __builtin_convertvector(IntVec<T>(size) >> kDropped, Words);
    return __builtin_convertvector(steps, Vec<T>) * T(0x1p-8);
  }

  // The curve never jumps, so any run of it has tight bounds. A Z curve needed thrice the visits.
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

  TORCHROI_INLINE bool is_alive(uint32_t slot) const {
    return levels_[0].alive[slot / kBlock] >> slot % kBlock & 1;
  }

  // A batch of boxes descends the tree together, a level at a time, which leaves no branch to
  // mispredict. Their overlaps then take effect in rank order.
  void settle(const uint32_t* numbers, const uint32_t* slots, int size) {
    Queries queries;
    for (int i = 0; i < size; i += kLanes<T>) {
      const BoxLanes<T> box = gather_boxes<T>(boxes_, numbers + i, size - i);
      const Bounds own = bounds_of(box);
      for (int bound = 0; bound < kBounds; ++bound) {
        store<T>(queries.limits[bound] + i, -own.of[(bound + kBounds / 2) % kBounds]);
      }
      store<T>(queries.x1 + i, box.x1), store<T>(queries.y1 + i, box.y1);
      store<T>(queries.x2 + i, box.x2), store<T>(queries.y2 + i, box.y2);
      store<T>(queries.area + i, box.area);
    }
    uint32_t* visits = visits_[top_ % 2].reserve(kBatch);
    int64_t count = size;
    for (int query = 0; query < size; ++query) visits[query] = uint32_t(query) << kNodeBits;
    for (int depth = top_; depth > 0; --depth) {
      uint32_t* below = visits_[(depth - 1) % 2].reserve(
          minimum(count * kBlock, size * levels_[depth - 1].size) + kBlock);
      count = descend(levels_[depth], queries, visits, count, below) - below;
      visits = below;
    }
    uint16_t* alive = levels_[0].alive.data();
    uint16_t* overlaps = overlaps_.reserve(count);
    const Vec<T> threshold = splat<Vec<T>>(threshold_);
    int64_t hits = 0;
    for (int64_t i = 0; i < count; ++i) {
      const size_t visit = visits[i], query = visit >> kNodeBits, leaf = visit & kNodeMask;
      const unsigned itself = unsigned(slots[query] / kBlock == leaf) << slots[query] % kBlock;
      const BoxLanes<T> box = in_every_lane(queries.box(query));
      overlaps[i] = leaves_[leaf].overlapping(box, threshold) & alive[leaf] & ~itself;
    }
    for (int64_t i = 0; i < count; ++i) {
      visits[hits] = visits[i], overlaps[hits] = overlaps[i];
      hits += overlaps[i] != 0;
    }
    // IoU is symmetric, so a box that is still alive overlaps no earlier survivor.
    for (int64_t i = 0; i < hits; ++i) {
      uint32_t node = visits[i] & kNodeMask;
      alive[node] &= ~(overlaps[i] * is_alive(slots[visits[i] >> kNodeBits]));
      for (int depth = 0; depth < top_ && levels_[depth].alive[node] == 0;
           ++depth, node /= kBlock) {
        levels_[depth + 1].alive[node / kBlock] &= ~(1u << node % kBlock);
      }
    }
  }

  uint32_t* descend(const Level& level, const Queries& queries, const uint32_t* visits,
                    int64_t count, uint32_t* end) {
    const Node* nodes = level.nodes.data();
    uint16_t* found = overlaps_.reserve(count);
    const uint16_t* alive = level.alive.data();
    for (int64_t i = 0; i < count; ++i) {
      const size_t visit = visits[i], query = visit >> kNodeBits, node = visit & kNodeMask;
      unsigned bits = 0;
      TORCHROI_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        bits |= lanes_within<T>(nodes[node].children[v].of, queries.limits[0] + query, kBatch)
                << v * kLanes<T>;
      }
      found[i] = bits & alive[node];
    }
    for (int64_t i = 0; i < count; ++i) {
      end = append_set_bits(end, (visits[i] & ~kNodeMask) + (visits[i] & kNodeMask) * kBlock,
                            found[i]);
    }
    return end;
  }

  const void* boxes_;
  T threshold_;
  BoxBlock<T>* leaves_;
  Level levels_[8];  // level 0 is the leaves
  int top_;
  Scratch<uint32_t> slots_;  // for each rank, its place among the leaves
  Scratch<Entry> order_;

  Scratch<uint32_t> visits_[2];
  Scratch<uint16_t> overlaps_;
  Sorter sorter_;
};

}  // namespace
}  // namespace torchroi
