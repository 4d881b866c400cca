// A bounding volume hierarchy over boxes, for one thread. docs/cpu-boxes.md defines the terms.
//
// The boxes are put in spatial order and cut into leaves of 16. Each node above holds the bounds of
// 16 children, one in each lane, so that a few vector comparisons test them all.
//
// Note [Finding overlaps without trying every pair]
// If two boxes have an IoU above t, then so have their extents on each axis. It follows that their
// cores meet, a core being a box with t / (1 + t) of its size cut from every side, and that each is
// at least t times as wide and as tall as the other. That makes four intervals which must overlap.
// A tree bounds these intervals, and only prunes: every decision is the exact IoU test's. Lowering
// t a little covers rounding, and boxes whose sizes could underflow use t = 0.
#pragma once

#include "cpu/nms/spatial_order.h"

namespace torchroi {
namespace {

template <class T>
class BoxTree {
 public:
  static constexpr int kBatch = 64;  // the most queries that descend together
  static constexpr int kBounds = 8;  // the two ends of four intervals

  // Boxes to look up together.
  struct Queries {
    T limits[kBounds][kBatch];  // a node can hold an overlap if no bound exceeds its limit
    T x1[kBatch], y1[kBatch], x2[kBatch], y2[kBatch], area[kBatch];

    TORCHROI_INLINE BoxLanes<T> box(size_t i) const {
      return in_every_lane(Box<T>{x1[i], y1[i], x2[i], y2[i], area[i], 0});
    }
  };

  // A visit is a query at a node. It packs the query's index above the node's.
  struct Visits {
    uint32_t* items;
    int64_t count;
  };
  static TORCHROI_INLINE size_t query_of(size_t visit) { return visit >> kNodeBits; }
  static TORCHROI_INLINE size_t node_of(size_t visit) { return visit & kNodeMask; }

  // Indexes the boxes `indices[0..count)`, for IoUs above `threshold`. `leaves` has room for them.
  void build(const void* boxes, const uint32_t* indices, int64_t count, T threshold,
             BoxBlock<T>* leaves) {
    boxes_ = boxes;
    threshold_ = minimum(threshold, T(1));
    leaves_ = leaves;
    Entry* order = order_.reserve(count);
    std::iota(order, order + count, 0);
    SpatialOrder<T>(boxes, indices, threshold_, leaves->x1).arrange(order, count);
    slots_.reserve(count);
    start_level(0, count);
    start_level(1, levels_[0].size);
    for (int64_t leaf = 0; leaf < levels_[0].size; ++leaf) {
      uint32_t members[kBlockBoxes] = {};
      const int size = int(minimum<int64_t>(kBlockBoxes, count - leaf * kBlockBoxes));
      for (int i = 0; i < size; ++i) {
        const uint32_t slot = uint32_t(leaf * kBlockBoxes + i);
        const uint32_t position = index_of(order[slot]);
        members[i] = indices[position];
        slots_[position] = slot;
      }
      leaves[leaf].gather(boxes, members, size);
      Node bounds;
      for (int i = 0; i < kVectors; ++i) bounds.children[i] = bounds_of(leaves[leaf].lanes(i));
      enclose(bounds, levels_[1], leaf);
    }
    for (top_ = 1; levels_[top_].size > 1; ++top_) {
      start_level(top_ + 1, levels_[top_].size);
      for (int64_t node = 0; node < levels_[top_].size; ++node) {
        enclose(levels_[top_].nodes[node], levels_[top_ + 1], node);
      }
    }
  }

  // Where box `indices[position]` is: lane `slot % kBlockBoxes` of leaf `slot / kBlockBoxes`.
  TORCHROI_INLINE uint32_t slot_of(int64_t position) const { return slots_[position]; }
  TORCHROI_INLINE const BoxBlock<T>& leaf(size_t index) const { return leaves_[index]; }
  TORCHROI_INLINE unsigned alive_in(size_t leaf) const { return levels_[0].alive[leaf]; }
  TORCHROI_INLINE bool is_alive(uint32_t slot) const {
    return alive_in(slot / kBlockBoxes) >> slot % kBlockBoxes & 1;
  }

  // Also hides each node that this empties, so that no later query enters it.
  TORCHROI_INLINE void remove(size_t leaf, unsigned lanes) {
    levels_[0].alive[leaf] &= ~lanes;
    size_t node = leaf;
    for (size_t depth = 0; levels_[depth].alive[node] == 0 && int(depth) < top_; ++depth) {
      levels_[depth + 1].alive[node / kBlockBoxes] &= ~(1u << node % kBlockBoxes);
      node /= kBlockBoxes;
    }
  }

  // The leaves that may hold an overlap with each of the boxes `indices[0..size)`, in order of
  // query and leaf. The batch descends a level at a time, which leaves no branch to mispredict.
  Visits find_leaves(const uint32_t* indices, int size, Queries& queries) {
    for (int i = 0; i < size; i += kLanes<T>) {
      const BoxLanes<T> box = size == 1 ? in_every_lane(read_box<T>(boxes_, *indices))
                                        : gather_boxes<T>(boxes_, indices + i, size - i);
      const Bounds own = bounds_of(box);
      // Two intervals overlap if each starts before the other ends.
      for (int bound = 0; bound < kBounds; ++bound) {
        store<T>(queries.limits[bound] + i, -own.of[(bound + kBounds / 2) % kBounds]);
      }
      store<T>(queries.x1 + i, box.x1);
      store<T>(queries.y1 + i, box.y1);
      store<T>(queries.x2 + i, box.x2);
      store<T>(queries.y2 + i, box.y2);
      store<T>(queries.area + i, box.area);
    }
    Visits visits{visits_[top_ % 2].reserve(kBatch), size};
    for (int query = 0; query < size; ++query) visits.items[query] = uint32_t(query) << kNodeBits;
    for (int depth = top_; depth > 0; --depth) {
      const int64_t most = minimum(visits.count * kBlockBoxes, size * levels_[depth - 1].size);
      uint32_t* below = visits_[(depth - 1) % 2].reserve(most + kBlockBoxes);
      visits = descend(levels_[depth], queries, visits, below);
    }
    return visits;
  }

 private:
  static constexpr int kVectors = BoxBlock<T>::kVectors;
  static constexpr int kNodeBits = 26;  // leaves room for kBatch queries in 32 bits
  static constexpr uint32_t kNodeMask = (1u << kNodeBits) - 1;
  static constexpr T kRoundingMargin = T(1e-4);     // of IoU
  static constexpr T kSmallestSafeSize = T(1e-30);  // of a side or an area

  // The four intervals' starts, then their negated ends, so that every bound is a minimum.
  struct Bounds {
    Vec<T> of[kBounds];
  };
  struct Node {
    Bounds children[kVectors];
  };
  struct Level {
    Scratch<Node> nodes;
    Scratch<uint16_t> alive;  // for each node, the children that hold a box not yet removed
    int64_t size;
  };

  TORCHROI_INLINE Bounds bounds_of(const BoxLanes<T>& box) const {
    const Vec<T> width = box.x2 - box.x1;
    const Vec<T> height = box.y2 - box.y1;
    const T lowered = maximum(threshold_ - kRoundingMargin, T(0));
    const auto normal = minimum(box.area, minimum(width, height)) > kSmallestSafeSize;
    const Vec<T> share = when(normal, splat<Vec<T>>(lowered));
    const Vec<T> cut = when(normal, splat<Vec<T>>(lowered / (1 + lowered)));
    Bounds bounds{{box.x1 + cut * width, box.y1 + cut * height, share * width, share * height,
                   cut * width - box.x2, cut * height - box.y2, -width, -height}};
    const auto can_overlap = (width > 0) & (box.area > 0) & (box.area < kInfinity<T>);
    for (Vec<T>& bound : bounds.of) bound = choose(can_overlap, bound, splat<Vec<T>>(kInfinity<T>));
    return bounds;
  }

  // Makes room for a level. Lanes with no child get bounds that no query meets.
  void start_level(int depth, int64_t children) {
    Level& level = levels_[depth];
    level.size = ceil_div(children, kBlockBoxes);
    level.alive.reserve(level.size);
    for (int64_t i = 0; i < level.size; ++i)
      level.alive[i] = first_bits(children - i * kBlockBoxes);
    if (depth == 0) return;
    for (Bounds& spare : level.nodes.reserve(level.size)[level.size - 1].children) {
      for (Vec<T>& bound : spare.of) bound = splat<Vec<T>>(kInfinity<T>);
    }
  }

  // Writes the bounds around all of `members` into its parent's lane.
  static TORCHROI_INLINE void enclose(const Node& members, Level& parents, int64_t child) {
    Bounds& target = parents.nodes[child / kBlockBoxes].children[child % kBlockBoxes / kLanes<T>];
    for (int bound = 0; bound < kBounds; ++bound) {
      Vec<T> lowest = members.children[0].of[bound];
      for (int i = 1; i < kVectors; ++i) lowest = minimum(lowest, members.children[i].of[bound]);
      const T value = reduce_lanes<Reduction::Min>(lowest);
      memcpy(reinterpret_cast<T*>(&target.of[bound]) + child % kLanes<T>, &value, sizeof(T));
    }
  }

  // Turns visits to a level's nodes into visits to those children that may hold an overlap.
  // Two loops, so that the tests do not wait for the appends, whose addresses depend on them.
  Visits descend(const Level& level, const Queries& queries, const Visits visits, uint32_t* below) {
    const Node* nodes = level.nodes.data();
    const uint16_t* alive = level.alive.data();
    uint16_t* found = found_.reserve(visits.count);
    for (int64_t i = 0; i < visits.count; ++i) {
      const size_t query = query_of(visits.items[i]);
      const size_t node = node_of(visits.items[i]);
      unsigned bits = 0;
      TORCHROI_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        bits |= lanes_within<T>(nodes[node].children[v].of, queries.limits[0] + query, kBatch)
                << v * kLanes<T>;
      }
      found[i] = bits & alive[node];
    }
    uint32_t* end = below;
    for (int64_t i = 0; i < visits.count; ++i) {
      const uint32_t visit = visits.items[i];
      end = append_set_bits(end, (visit & ~kNodeMask) + node_of(visit) * kBlockBoxes, found[i]);
    }
    return {below, end - below};
  }

  const void* boxes_;
  T threshold_;
  BoxBlock<T>* leaves_;
  Level levels_[8];  // level 0 is the leaves
  int top_;          // the root's level
  Scratch<uint32_t> slots_;
  Scratch<uint32_t> visits_[2];  // of alternate levels
  Scratch<Entry> order_;
  Scratch<uint16_t> found_;
};

}  // namespace
}  // namespace torchroi
