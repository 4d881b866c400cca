// Hard NMS within one group. Each kept box sweeps over those left, which is fastest while few are
// kept; once that looks dearer than building a tree, the tree takes over.
#pragma once

#include "cpu/nms/box_tree.h"

namespace torchroi {
namespace {

template <class T>
class GroupNms {
 public:
  // Moves at most `limit` survivors of the boxes `ranked[0..count)` to the front.
  int64_t run(const void* boxes, uint32_t* ranked, int64_t count, T threshold, int64_t limit) {
    if (threshold >= 1 || count == 1) return minimum(count, limit);
    int64_t kept = 0;
    while (count > 0) {
      const int64_t before = count;
      const int64_t swept = sweep(boxes, ranked + kept, count, threshold, limit - kept);
      kept += swept;
      if (kept == limit || count == 0) break;
      if (prefers_tree(count, swept, before - count, limit - kept)) {
        return kept + finish_by_tree(boxes, ranked + kept, count, threshold, limit - kept);
      }
    }
    return kept;
  }

 private:
  using Tree = BoxTree<T>;
  static constexpr int64_t kSweepsPerRound = 8;

  // Extrapolates from the boxes that recent sweeps removed. Costs are in vector IoU tests.
  static bool prefers_tree(int64_t left, int64_t swept, int64_t removed, int64_t wanted) {
    const double sweeps = minimum(double(wanted), double(left) * swept / removed);
    return sweeps * left / (2 * kLanes<T>) > 6.0 * left + 20 * sweeps;
  }

  // Leaves the boxes kept and then the `count` undecided ones in `ranked`, and returns the number
  // kept. It stops after a round of sweeps that halves the boxes, or that calls for the tree.
  int64_t sweep(const void* boxes, uint32_t* ranked, int64_t& count, T threshold, int64_t limit) {
    const int64_t size = ceil_div(count, kBlock);
    BoxBlock<T>* blocks = blocks_.reserve(size);
    uint16_t* alive = alive_.reserve(size);
    for (int64_t i = 0; i < size; ++i) {
      blocks[i].gather(boxes, ranked + i * kBlock, count - i * kBlock);
      alive[i] = first_bits(count - i * kBlock);
    }
    int64_t kept = 0, first = 0;
    while (first < size) {
      if (alive[first] == 0) {
        ++first;
        continue;
      }
      const uint32_t number = ranked[first * kBlock + __builtin_ctz(alive[first])];
      ranked[kept++] = number;
      alive[first] &= alive[first] - 1;
      if (kept == limit) return kept;
      const BoxLanes<T> box = in_every_lane(read_box<T>(boxes, number));
      for (int64_t i = first; i < size; ++i) {
        alive[i] &= ~blocks[i].overlapping(box, splat<Vec<T>>(threshold));
      }
      if (kept % kSweepsPerRound != 0 || size - first < 8) continue;
      int64_t left = 0;
      for (int64_t i = first; i < size; ++i) left += __builtin_popcount(alive[i]);
      if (2 * left < (size - first) * kBlock ||
          prefers_tree(left, kept, count - left, limit - kept))
        break;
    }
    uint32_t* end = ranked + kept;
    for (int64_t i = first; i < size; ++i) {
      for (int lane = 0; lane < minimum<int64_t>(kBlock, count - i * kBlock); ++lane) {
        if (i * kBlock + lane < kept) continue;
        *end = ranked[i * kBlock + lane];
        end += alive[i] >> lane & 1;
      }
    }
    count = end - (ranked + kept);
    return kept;
  }

  int64_t finish_by_tree(const void* boxes, uint32_t* ranked, int64_t count, T threshold,
                         int64_t limit) {
    tree_.build(boxes, ranked, count, threshold, blocks_.data());
    int64_t kept = 0;
    for (int64_t next = 0; next < count && kept < limit;) {
      uint32_t numbers[Tree::kBatch] = {}, slots[Tree::kBatch];
      int size = 0;
      for (; next < count && size < Tree::kBatch; ++next) {
        numbers[size] = ranked[next], slots[size] = tree_.slot_of(next);
        size += tree_.is_alive(slots[size]);
      }
      settle(numbers, slots, size, splat<Vec<T>>(threshold));
      for (int i = 0; i < size && kept < limit; ++i) {
        ranked[kept] = numbers[i];
        kept += tree_.is_alive(slots[i]);
      }
    }
    return kept;
  }

  // Finds a batch's overlaps all at once, and then lets them take effect in rank order.
  void settle(const uint32_t* numbers, const uint32_t* slots, int size, Vec<T> threshold) {
    typename Tree::Queries queries;
    const auto [visits, count] = tree_.find_leaves(numbers, size, queries);
    uint16_t* overlaps = overlaps_.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      const size_t query = Tree::query_of(visits[i]), leaf = Tree::node_of(visits[i]);
      const unsigned itself = unsigned(slots[query] / kBlock == leaf) << slots[query] % kBlock;
      overlaps[i] = tree_.leaf(leaf).overlapping(queries.box(query), threshold) &
                    tree_.alive_in(leaf) & ~itself;
    }
    int64_t hits = 0;
    for (int64_t i = 0; i < count; ++i) {
      visits[hits] = visits[i], overlaps[hits] = overlaps[i];
      hits += overlaps[i] != 0;
    }
    // IoU is symmetric, so a box that is still alive overlaps no earlier survivor.
    for (int64_t i = 0; i < hits; ++i) {
      tree_.remove(Tree::node_of(visits[i]),
                   overlaps[i] * tree_.is_alive(slots[Tree::query_of(visits[i])]));
    }
  }

  Scratch<BoxBlock<T>> blocks_;
  Scratch<uint16_t> alive_, overlaps_;
  Tree tree_;
};

}  // namespace
}  // namespace torchroi
