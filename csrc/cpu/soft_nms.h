// Soft-NMS. Each pick sweeps the remaining boxes, which are repacked as they leave.
#pragma once

#include "../geometry/selection.h"
#include "box_lanes.h"
#include "tasks.h"

namespace torchroi {
namespace {

template <class T>
class SoftNms {
 public:
  explicit SoftNms(const SoftNmsProblem& problem)
      : problem_(problem), decay_(problem.decay), floor_(T(problem.score_threshold)) {}

  void run() {
    // One vector to spare, so that repacking can pad the last.
    scores_.reserve(problem_.count + kLanes<T>);
    numbers_.reserve(problem_.count);
    boxes_.reserve(ceil_div(problem_.count, kLanes<T>));
    overlaps_.reserve(ceil_div(problem_.count, kLanes<T>));
    size_ = problem_.count;
    for (int64_t i = 0; i < size_; ++i) {
      const T score = static_cast<const T*>(problem_.scores)[i];
      scores_[i] = score > floor_ ? score : kGone, numbers_[i] = uint32_t(i);
    }
    repack();
    int64_t kept = 0;
    for (; left_ > 0 && kept < problem_.max_output; ++kept) {
      const int64_t pick = best_slot();
      const uint32_t number = numbers_[pick];
      problem_.keep[kept] = number;
      static_cast<T*>(problem_.keep_scores)[kept] = std::exchange(scores_[pick], kGone);
      --left_;
      decay_around(number);
      if (8 * (size_ - left_) > size_ + 8 * kLanes<T>) repack();
    }
    *problem_.keep_count = kept;
  }

 private:
  // No score that is above the threshold can equal this.
  static constexpr T kGone = -kInfinity<T>;

  // Keeps the boxes' order, which breaks ties.
  void repack() {
    left_ = 0;
    for (int64_t i = 0; i < size_; ++i) {
      const T score = scores_[i];
      scores_[left_] = score, numbers_[left_] = numbers_[i];
      left_ += score != kGone;
    }
    size_ = left_;
    std::fill_n(&scores_[size_], kLanes<T>, kGone);
    for (int64_t i = 0; i < size_; i += kLanes<T>) {
      boxes_[i / kLanes<T>] = gather_boxes<T>(problem_.boxes, &numbers_[i], size_ - i);
    }
  }

  int64_t best_slot() const {
    Vec<T> highest = splat<Vec<T>>(kGone);
    for (int64_t i = 0; i < size_; i += kLanes<T>) highest = maximum(highest, load<T>(&scores_[i]));
    highest = splat<Vec<T>>(reduce_lanes<Reduction::Max>(highest));
    for (int64_t i = 0;; i += kLanes<T>) {
      const unsigned bits = lanes_above<true>(load<T>(&scores_[i]), highest);
      if (bits) return i + __builtin_ctz(bits);
    }
  }

  // Few boxes overlap the pick, so they are listed first, without branches, and then decayed.
  void decay_around(uint32_t number) {
    const BoxLanes<T> pick = in_every_lane(read_box<T>(problem_.boxes, number));
    const Vec<T> onset = splat<Vec<T>>(decay_.onset), gone = splat<Vec<T>>(kGone);
    const BoxLanes<T>* boxes = boxes_.data();
    T* scores = scores_.data();
    Overlaps* end = overlaps_.data();
    for (int64_t i = 0, size = size_; i < size; i += kLanes<T>) {
      const Vec<T> ious = plain_iou(pick, *boxes++);
      const unsigned lanes = lanes_above(ious, onset) & lanes_above(load<T>(scores + i), gone);
      end->ious = ious, end->first = uint32_t(i), end->lanes = lanes;
      end += lanes != 0;
    }
    const int64_t* groups = problem_.groups;
    for (const Overlaps* found = overlaps_.data(); found != end; ++found) {
      for (unsigned lanes = found->lanes; lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        const int64_t slot = found->first + lane;
        if (groups && groups[numbers_[slot]] != groups[number]) continue;
        const T score = scores[slot] * decay_.factor(found->ious[lane]);
        scores[slot] = score > floor_ ? score : kGone;
        left_ -= !(score > floor_);
      }
    }
  }

  struct Overlaps {
    Vec<T> ious;
    uint32_t first, lanes;
  };

  const SoftNmsProblem& problem_;
  const Decay<T> decay_;
  const T floor_;
  Scratch<T> scores_;
  Scratch<uint32_t> numbers_;
  Scratch<BoxLanes<T>> boxes_;
  Scratch<Overlaps> overlaps_;
  int64_t size_, left_;
};

template <class T>
void soft_nms(const SoftNmsProblem& problem, Runtime&) {
  SoftNms<T>(problem).run();
}

}  // namespace
}  // namespace torchroi
