// Hard NMS within one group, on one thread. docs/cpu-boxes.md defines the terms.
//
// It starts by sweeping: each kept box is tested against all the undecided ones. That is fastest
// while few boxes are kept, and quadratic when many are. So it keeps estimating the sweeps still to
// come, and once they look dearer than building a BoxTree, the tree finishes the work.
#pragma once

#include "cpu/nms/box_tree.h"

namespace torchroi {
namespace {

// In sweep tests of one vector of boxes. Measured by `python -m benchmarks.box_costs`.
constexpr double kTreeCostPerBox = 6;
constexpr double kTreeCostPerKeptBox = 20;

const Route kNmsTree("nms_tree");

// What the latest sweeps did.
struct SweepProgress {
  int64_t kept;
  int64_t decided;  // kept or suppressed
};

// Assumes that the `undecided` boxes will be kept in the same proportion as the latest were.
template <class T>
bool uses_tree(int64_t undecided, SweepProgress latest, int64_t still_wanted) {
  if (latest.decided == 0) return kNmsTree.taken_if(false);
  const double to_keep =
      minimum(double(still_wanted), double(undecided) * latest.kept / latest.decided);
  // On average, half of the boxes are left for a sweep to test.
  const double sweep_cost = to_keep * undecided / (2 * kLanes<T>);
  const double tree_cost = kTreeCostPerBox * undecided + kTreeCostPerKeptBox * to_keep;
  return kNmsTree.taken_if(sweep_cost > tree_cost);
}

template <class T>
class GroupNms {
 public:
  // `ranked[0..count)` are indices into `boxes`, best first. Moves at most `limit` survivors to the
  // front, and returns their number.
  int64_t run(const void* boxes, uint32_t* ranked, int64_t count, T threshold, int64_t limit) {
    if (threshold >= 1 || count == 1) return minimum(count, limit);
    int64_t kept = 0;
    SweepProgress latest{0, 0};
    while (count > 0 && kept < limit) {
      if (uses_tree<T>(count, latest, limit - kept)) {
        return kept + finish_by_tree(boxes, ranked + kept, count, threshold, limit - kept);
      }
      latest = sweep(boxes, ranked + kept, count, threshold, limit - kept);
      kept += latest.kept;
      count -= latest.decided;
    }
    return kept;
  }

 private:
  using Tree = BoxTree<T>;
  // Counting the undecided boxes costs about one sweep, so it is done only every few, and never
  // near the end.
  static constexpr int64_t kSweepsPerCount = 8;
  static constexpr int64_t kFewestBlocksToCount = 8;

  // Packs the boxes into blocks and sweeps them, until half of the lanes are idle or the tree looks
  // cheaper. Leaves the kept boxes in `ranked`, followed by the undecided ones.
  SweepProgress sweep(const void* boxes, uint32_t* ranked, int64_t count, T threshold,
                      int64_t limit) {
    const int64_t size = ceil_div(count, kBlockBoxes);
    BoxBlock<T>* blocks = blocks_.reserve(size);
    uint16_t* alive = alive_.reserve(size);
    for (int64_t i = 0; i < size; ++i) {
      blocks[i].gather(boxes, ranked + i * kBlockBoxes, count - i * kBlockBoxes);
      alive[i] = first_bits(count - i * kBlockBoxes);
    }
    int64_t kept = 0;
    int64_t first = 0;  // no earlier block has a box alive
    while (first < size) {
      if (alive[first] == 0) {
        ++first;
        continue;
      }
      const uint32_t index = ranked[first * kBlockBoxes + __builtin_ctz(alive[first])];
      ranked[kept++] = index;
      alive[first] &= alive[first] - 1;
      if (kept == limit) return {kept, count};
      const BoxLanes<T> box = in_every_lane(read_box<T>(boxes, index));
      for (int64_t i = first; i < size; ++i) {
        alive[i] &= ~blocks[i].overlapping(box, splat<Vec<T>>(threshold));
      }
      if (kept % kSweepsPerCount != 0 || size - first < kFewestBlocksToCount) continue;
      int64_t undecided = 0;
      for (int64_t i = first; i < size; ++i) undecided += __builtin_popcount(alive[i]);
      if (2 * undecided < (size - first) * kBlockBoxes) break;
      if (uses_tree<T>(undecided, {kept, count - undecided}, limit - kept)) break;
    }
    uint32_t* end = ranked + kept;
    for (int64_t i = first; i < size; ++i) {
      for (int lane = 0; lane < minimum<int64_t>(kBlockBoxes, count - i * kBlockBoxes); ++lane) {
        if (i * kBlockBoxes + lane < kept) continue;
        *end = ranked[i * kBlockBoxes + lane];
        end += alive[i] >> lane & 1;
      }
    }
    return {kept, count - (end - (ranked + kept))};
  }

  // Takes the boxes that are still alive in batches, in rank order.
  int64_t finish_by_tree(const void* boxes, uint32_t* ranked, int64_t count, T threshold,
                         int64_t limit) {
    tree_.build(boxes, ranked, count, threshold, blocks_.reserve(ceil_div(count, kBlockBoxes)));
    int64_t kept = 0;
    for (int64_t next = 0; next < count && kept < limit;) {
      uint32_t indices[Tree::kBatch] = {};
      uint32_t slots[Tree::kBatch];
      int size = 0;
      for (; next < count && size < Tree::kBatch; ++next) {
        indices[size] = ranked[next];
        slots[size] = tree_.slot_of(next);
        size += tree_.is_alive(slots[size]);
      }
      suppress_overlaps(indices, slots, size, splat<Vec<T>>(threshold));
      for (int i = 0; i < size && kept < limit; ++i) {
        ranked[kept] = indices[i];
        kept += tree_.is_alive(slots[i]);
      }
    }
    return kept;
  }

  // Finds a batch's overlaps all at once, and then lets them take effect in rank order.
  void suppress_overlaps(const uint32_t* indices, const uint32_t* slots, int size,
                         Vec<T> threshold) {
    typename Tree::Queries queries;
    const auto [visits, count] = tree_.find_leaves(indices, size, queries);
    uint16_t* overlaps = overlaps_.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      const size_t query = Tree::query_of(visits[i]);
      const size_t leaf = Tree::node_of(visits[i]);
      const unsigned itself = unsigned(slots[query] / kBlockBoxes == leaf)
                              << slots[query] % kBlockBoxes;
      overlaps[i] = tree_.leaf(leaf).overlapping(queries.box(query), threshold) &
                    tree_.alive_in(leaf) & ~itself;
    }
    // Most visits find nothing. Dropping those without a branch shortens the last, sequential loop.
    int64_t hits = 0;
    for (int64_t i = 0; i < count; ++i) {
      visits[hits] = visits[i];
      overlaps[hits] = overlaps[i];
      hits += overlaps[i] != 0;
    }
    // IoU is symmetric, so a box that is still alive overlaps no earlier survivor.
    for (int64_t i = 0; i < hits; ++i) {
      const bool survives = tree_.is_alive(slots[Tree::query_of(visits[i])]);
      tree_.remove(Tree::node_of(visits[i]), overlaps[i] * survives);
    }
  }

  Scratch<BoxBlock<T>> blocks_;
  Scratch<uint16_t> alive_;     // for each block, a bit for each undecided box
  Scratch<uint16_t> overlaps_;  // for each visit, a bit for each box that the query overlaps
  Tree tree_;
};

}  // namespace
}  // namespace torchroi
