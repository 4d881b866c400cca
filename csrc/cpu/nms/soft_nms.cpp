// Soft-NMS. One tree finds the boxes that a pick overlaps, and a tournament over the same leaves
// finds the next pick.
#include "cpu/support/begin_target.h"

#include "cpu/nms/box_tree.h"
#include "geometry/selection.h"

namespace torchroi {
namespace {

// The highest score, and the lowest box number among those that have it.
template <class T>
class Tournament {
 public:
  // Marks a box that has left. No score that is above the threshold can equal it.
  static constexpr T kGone = -kInfinity<T>;

  struct Heat {
    T scores[kBlock];
    LaneInt<T> numbers[kBlock];
  };

  explicit Tournament(int64_t count) {
    Heat empty{};
    std::fill_n(empty.scores, kBlock, kGone);
    do {
      count = ceil_div(count, kBlock);
      std::fill_n(rounds_[depth_++].reserve(count), count, empty);
    } while (count > 1);
    rounds_[depth_].reserve(1);
  }

  Heat& leaf(size_t index) const { return rounds_[0][index]; }
  T best_score() const { return rounds_[depth_][0].scores[0]; }
  uint32_t best_number() const { return uint32_t(rounds_[depth_][0].numbers[0]); }

  // Call this after changing leaves. It overwrites their list, which is best in order.
  void replay(uint32_t* heats, int64_t count) {
    for (int round = 0; round < depth_; ++round) {
      int64_t parents = 0;
      for (uint32_t i = 0, last = ~0u; i < count; ++i) {
        const uint32_t heat = heats[i];
        play(rounds_[round][heat], rounds_[round + 1][heat / kBlock], heat % kBlock);
        heats[parents] = heat / kBlock;
        parents += std::exchange(last, heat / kBlock) != heat / kBlock;
      }
      count = parents;
    }
  }

 private:
  static TORCHROI_INLINE void play(const Heat& heat, Heat& next, int lane) {
    Vec<T> highest = load<T>(heat.scores);
    for (int i = kLanes<T>; i < kBlock; i += kLanes<T>)
      highest = maximum(highest, load<T>(heat.scores + i));
    const T best = reduce_lanes<Reduction::Max>(highest);
    unsigned tied = 0;
    for (int i = 0; i < kBlock; i += kLanes<T>)
      tied |= lanes_above<true>(load<T>(heat.scores + i), splat<Vec<T>>(best)) << i;
    LaneInt<T> number = heat.numbers[__builtin_ctz(tied)];
    while (best != kGone && (tied &= tied - 1))
      number = minimum(number, heat.numbers[__builtin_ctz(tied)]);
    next.scores[lane] = best, next.numbers[lane] = number;
  }

  Scratch<Heat> rounds_[9];  // the last holds the winner
  int depth_ = 0;
};

template <class T>
class SoftNms {
 public:
  // `numbers[0..count)` are the boxes that take part.
  SoftNms(const SoftNmsProblem& problem, const uint32_t* numbers, int64_t count)
      : problem_(problem), decay_(problem.decay), tournament_(count) {
    const int64_t leaves = ceil_div(count, kBlock);
    tree_.build(problem.boxes, numbers, count, decay_.onset, blocks_.reserve(leaves));
    slots_.reserve(problem.count);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t number = numbers[i], slot = slots_[number] = tree_.slot_of(i);
      auto& leaf = tournament_.leaf(slot / kBlock);
      leaf.scores[slot % kBlock] = static_cast<const T*>(problem.scores)[number];
      leaf.numbers[slot % kBlock] = number;
    }
    uint32_t* changed = changed_.reserve(leaves + 2);
    std::iota(changed, changed + leaves, 0);
    tournament_.replay(changed, leaves);
  }

  int64_t run() {
    int64_t kept = 0;
    for (; tournament_.best_score() != kGone && kept < problem_.max_output; ++kept) {
      problem_.keep[kept] = tournament_.best_number();
      static_cast<T*>(problem_.keep_scores)[kept] = tournament_.best_score();
      pick(tournament_.best_number());
    }
    return kept;
  }

 private:
  static constexpr T kGone = Tournament<T>::kGone;

  void pick(uint32_t number) {
    const uint32_t own_leaf = slots_[number] / kBlock, own_lane = slots_[number] % kBlock;
    tournament_.leaf(own_leaf).scores[own_lane] = kGone;
    tree_.remove(own_leaf, 1u << own_lane);
    typename BoxTree<T>::Queries queries;
    const auto [leaves, count] = tree_.find_leaves(&number, 1, queries);
    const BoxLanes<T> box = queries.box(0);
    uint32_t* end = changed_.data();
    *end++ = own_leaf;
    for (int64_t i = 0; i < count; ++i) {
      *end = leaves[i];
      end += decay_leaf(leaves[i], box, number) & (leaves[i] != own_leaf);
    }
    tournament_.replay(changed_.data(), end - changed_.data());
  }

  // Returns whether any score there changed.
  TORCHROI_INLINE bool decay_leaf(uint32_t index, const BoxLanes<T>& box, uint32_t number) {
    auto& leaf = tournament_.leaf(index);
    const int64_t* groups = problem_.groups;
    const Vec<T> floor = splat<Vec<T>>(T(problem_.score_threshold));
    unsigned changed = 0, staying = 0;
    for (int i = 0; i < kBlock; i += kLanes<T>) {
      const Vec<T> ious = plain_iou(box, tree_.leaf(index).lanes(i / kLanes<T>));
      unsigned lanes = lanes_above(ious, splat<Vec<T>>(decay_.onset)) & tree_.alive_in(index) >> i;
      for (unsigned rest = groups ? lanes : 0; rest; rest &= rest - 1) {
        const int lane = __builtin_ctz(rest);
        lanes &= ~(unsigned(groups[leaf.numbers[i + lane]] != groups[number]) << lane);
      }
      if (lanes == 0) continue;
      const auto decays = (splat<IntVec<T>>(lanes) >> lane_numbers<T>() & 1) != 0;
      const Vec<T> before = load<T>(leaf.scores + i);
      const Vec<T> after = choose(decays, before * decay_.factor(when(decays, ious)), before);
      store<T>(leaf.scores + i, choose(after > floor, after, splat<Vec<T>>(kGone)));
      changed |= lanes << i, staying |= lanes_above(after, floor) << i;
    }
    tree_.remove(index, changed & ~staying);
    return changed != 0;
  }

  const SoftNmsProblem& problem_;
  const Decay<T> decay_;
  Tournament<T> tournament_;
  BoxTree<T> tree_;
  Scratch<BoxBlock<T>> blocks_;
  Scratch<uint32_t> slots_, changed_;
};

template <class T>
void soft_nms(const SoftNmsProblem& problem, Runtime&) {
  Scratch<uint32_t> memory;
  uint32_t* numbers = memory.reserve(problem.count);
  int64_t count = 0;
  for (int64_t i = 0; i < problem.count; ++i) {
    numbers[count] = uint32_t(i);
    count += static_cast<const T*>(problem.scores)[i] > T(problem.score_threshold);
  }
  *problem.keep_count = count == 0 ? 0 : SoftNms<T>(problem, numbers, count).run();
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(SoftNmsProblem, soft_nms);

}  // namespace
}  // namespace torchroi
