// Soft-NMS. docs/cpu-boxes.md defines the terms.
//
// Each pick depends on the one before, so this runs on one thread. A BoxTree finds the leaves that
// a pick overlaps, and their scores decay a vector at a time. A tournament tree over the same
// leaves then finds the next pick, replaying only the nodes above a changed leaf.
#include "cpu/support/begin_target.h"

#include "cpu/nms/box_tree.h"
#include "geometry/selection.h"

namespace torchroi {
namespace {

// A 16-way tournament tree. The winner has the highest score, and the lowest index among equals.
template <class T>
class Tournament {
 public:
  // Marks a box that has left. No score that is above the threshold can equal it.
  static constexpr T kGone = -kInfinity<T>;

  struct Node {
    T scores[kBlockBoxes];
    LaneInt<T> indices[kBlockBoxes];
  };

  explicit Tournament(int64_t count) {
    Node empty{};
    std::fill_n(empty.scores, kBlockBoxes, kGone);
    do {
      count = ceil_div(count, kBlockBoxes);
      std::fill_n(rounds_[depth_++].reserve(count), count, empty);
    } while (count > 1);
    rounds_[depth_].reserve(1);
  }

  Node& leaf(size_t index) const { return rounds_[0][index]; }
  T best_score() const { return rounds_[depth_][0].scores[0]; }
  uint32_t best_index() const { return uint32_t(rounds_[depth_][0].indices[0]); }

  // Call this with the list of leaves that have changed. It overwrites the list, and is fastest if
  // siblings are adjacent in it.
  void replay(uint32_t* nodes, int64_t count) {
    for (int round = 0; round < depth_; ++round) {
      int64_t parents = 0;
      uint32_t last = ~0u;
      for (uint32_t i = 0; i < count; ++i) {
        const uint32_t node = nodes[i];
        play(rounds_[round][node], rounds_[round + 1][node / kBlockBoxes], node % kBlockBoxes);
        nodes[parents] = node / kBlockBoxes;
        parents += std::exchange(last, node / kBlockBoxes) != node / kBlockBoxes;
      }
      count = parents;
    }
  }

 private:
  // Puts a node's winner in its lane of the parent.
  static TORCHROI_INLINE void play(const Node& node, Node& parent, int lane) {
    Vec<T> highest = load<T>(node.scores);
    for (int i = kLanes<T>; i < kBlockBoxes; i += kLanes<T>) {
      highest = maximum(highest, load<T>(node.scores + i));
    }
    const T best = reduce_lanes<Reduction::Max>(highest);
    unsigned tied = 0;
    for (int i = 0; i < kBlockBoxes; i += kLanes<T>) {
      tied |= lanes_above<true>(load<T>(node.scores + i), splat<Vec<T>>(best)) << i;
    }
    LaneInt<T> index = node.indices[__builtin_ctz(tied)];
    if (best != kGone) {
      for (unsigned rest = tied & (tied - 1); rest; rest &= rest - 1) {
        index = minimum(index, node.indices[__builtin_ctz(rest)]);
      }
    }
    parent.scores[lane] = best;
    parent.indices[lane] = index;
  }

  Scratch<Node> rounds_[9];  // the last holds the winner
  int depth_ = 0;
};

template <class T>
class SoftNms {
 public:
  // `indices[0..count)` are the boxes that take part.
  SoftNms(const SoftNmsProblem& problem, const uint32_t* indices, int64_t count)
      : problem_(problem), decay_(problem.decay), tournament_(count) {
    const int64_t leaves = ceil_div(count, kBlockBoxes);
    tree_.build(problem.boxes, indices, count, decay_.onset, blocks_.reserve(leaves));
    slots_.reserve(problem.count);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t index = indices[i];
      const uint32_t slot = tree_.slot_of(i);
      slots_[index] = slot;
      auto& leaf = tournament_.leaf(slot / kBlockBoxes);
      leaf.scores[slot % kBlockBoxes] = static_cast<const T*>(problem.scores)[index];
      leaf.indices[slot % kBlockBoxes] = index;
    }
    uint32_t* changed = changed_.reserve(leaves + 2);
    std::iota(changed, changed + leaves, 0);
    tournament_.replay(changed, leaves);
  }

  int64_t run() {
    int64_t kept = 0;
    for (; tournament_.best_score() != kGone && kept < problem_.max_output; ++kept) {
      problem_.keep[kept] = tournament_.best_index();
      static_cast<T*>(problem_.keep_scores)[kept] = tournament_.best_score();
      pick(tournament_.best_index());
    }
    return kept;
  }

 private:
  static constexpr T kGone = Tournament<T>::kGone;

  void pick(uint32_t index) {
    const uint32_t own_leaf = slots_[index] / kBlockBoxes;
    const uint32_t own_lane = slots_[index] % kBlockBoxes;
    tournament_.leaf(own_leaf).scores[own_lane] = kGone;
    tree_.remove(own_leaf, 1u << own_lane);
    typename BoxTree<T>::Queries queries;
    const auto [leaves, count] = tree_.find_leaves(&index, 1, queries);
    const BoxLanes<T> box = queries.box(0);
    uint32_t* end = changed_.data();
    *end++ = own_leaf;
    for (int64_t i = 0; i < count; ++i) {
      const bool changed = decay_leaf(leaves[i], box, index);
      *end = leaves[i];
      end += changed & (leaves[i] != own_leaf);
    }
    tournament_.replay(changed_.data(), end - changed_.data());
  }

  // Decays the scores that the picked box overlaps, and drops those that fall to the threshold.
  // Returns whether any changed.
  TORCHROI_INLINE bool decay_leaf(uint32_t which, const BoxLanes<T>& box, uint32_t picked) {
    auto& leaf = tournament_.leaf(which);
    const int64_t* groups = problem_.groups;
    const Vec<T> floor = splat<Vec<T>>(T(problem_.score_threshold));
    unsigned changed = 0;
    unsigned staying = 0;
    for (int i = 0; i < kBlockBoxes; i += kLanes<T>) {
      const Vec<T> ious = plain_iou(box, tree_.leaf(which).lanes(i / kLanes<T>));
      unsigned lanes = lanes_above(ious, splat<Vec<T>>(decay_.onset)) & tree_.alive_in(which) >> i;
      for (unsigned rest = groups ? lanes : 0; rest; rest &= rest - 1) {
        const int lane = __builtin_ctz(rest);
        lanes &= ~(unsigned(groups[leaf.indices[i + lane]] != groups[picked]) << lane);
      }
      if (lanes == 0) continue;
      const auto decays = (splat<IntVec<T>>(lanes) >> lane_numbers<T>() & 1) != 0;
      const Vec<T> before = load<T>(leaf.scores + i);
      const Vec<T> after = choose(decays, before * decay_.factor(when(decays, ious)), before);
      store<T>(leaf.scores + i, choose(after > floor, after, splat<Vec<T>>(kGone)));
      changed |= lanes << i;
      staying |= lanes_above(after, floor) << i;
    }
    tree_.remove(which, changed & ~staying);
    return changed != 0;
  }

  const SoftNmsProblem& problem_;
  const Decay<T> decay_;
  Tournament<T> tournament_;
  BoxTree<T> tree_;
  Scratch<BoxBlock<T>> blocks_;
  Scratch<uint32_t> slots_;    // by box index
  Scratch<uint32_t> changed_;  // leaves
};

template <class T>
void soft_nms(const SoftNmsProblem& problem, Runtime&) {
  Scratch<uint32_t> memory;
  uint32_t* indices = memory.reserve(problem.count);
  int64_t count = 0;
  for (int64_t i = 0; i < problem.count; ++i) {
    indices[count] = uint32_t(i);
    count += static_cast<const T*>(problem.scores)[i] > T(problem.score_threshold);
  }
  *problem.keep_count = count == 0 ? 0 : SoftNms<T>(problem, indices, count).run();
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(SoftNmsProblem, soft_nms);

}  // namespace
}  // namespace torchroi
