// Matching boxes to ground truths without the IoU matrix. Boxes go in the lanes, a chunk at a time.
#include "cpu/support/begin_target.h"

#include "cpu/boxes/box_lanes.h"
#include "cpu/support/tasks.h"
#include "geometry/selection.h"

namespace torchroi {
namespace {

template <class T>
class Matcher {
 public:
  Matcher(const MatchProblem& problem, int64_t batch)
      : problem_(problem),
        first_truth_(batch * problem.truth_count),
        first_box_(batch * problem.box_count),
        section_size_(ceil_div(ceil_div(problem.box_count, kMostSections), kChunk) * kChunk),
        sections_(ceil_div(problem.box_count, section_size_)) {}

  void run(Runtime& runtime) {
    const int64_t truths = problem_.truth_count;
    const int threads =
        threads_for(runtime, double(problem_.box_count) * (4 + 8.0 * truths / kLanes<T>));
    T* peaks = peaks_.zeros(problem_.allow_low_quality ? (sections_ + 1) * truths : 0);
    run_shares(runtime, threads, sections_, [&](int64_t begin, int64_t end) {
      for (int64_t section = begin; section < end; ++section) match_section(section, nullptr);
    });
    if (!problem_.allow_low_quality) return;
    T* highest = peaks + sections_ * truths;
    for (int64_t section = 0; section < sections_; ++section) {
      for (int64_t truth = 0; truth < truths; ++truth) {
        highest[truth] = maximum(highest[truth], peaks[section * truths + truth]);
      }
    }
    run_shares(runtime, threads, sections_, [&](int64_t begin, int64_t end) {
      for (int64_t section = begin; section < end; ++section) match_section(section, highest);
    });
  }

 private:
  static constexpr int kChunk = 256, kMostSections = 64;

  // Each section records its highest IoU with every truth. A second visit, given the `highest` of
  // all, searches only the sections that attain one.
  void match_section(int64_t section, const T* highest) {
    T* peaks =
        problem_.allow_low_quality ? peaks_.data() + section * problem_.truth_count : nullptr;
    const int64_t end = minimum((section + 1) * section_size_, problem_.box_count);
    for (int64_t first = section * section_size_; first < end; first += kChunk) {
      const int count = int(minimum<int64_t>(kChunk, end - first));
      BoxLanes<T> boxes[kChunk / kLanes<T>];
      for (int i = 0; i < count; i += kLanes<T>) {
        boxes[i / kLanes<T>] = load_boxes<T>(problem_.boxes, first_box_ + first + i, count - i);
      }
      if (highest) {
        promote(boxes, first_box_ + first, count, peaks, highest);
      } else {
        match_chunk(boxes, first_box_ + first, count, peaks);
      }
    }
  }

  TORCHROI_INLINE BoxLanes<T> truth_lanes(int64_t truth) const {
    return in_every_lane(read_box<T>(problem_.truths, first_truth_ + truth));
  }

  // Returns the highest IoU. NaN fails every comparison, and so counts as no overlap.
  TORCHROI_INLINE Vec<T> challenge(int64_t truth, const BoxLanes<T>* boxes, int vectors,
                                   Vec<T>* best_iou, IntVec<T>* best_truth) const {
    const BoxLanes<T> lanes = truth_lanes(truth);
    Vec<T> peak{};
    for (int i = 0; i < vectors; ++i) {
      const Vec<T> iou = as_matched(problem_, plain_iou(lanes, boxes[i]));
      best_truth[i] = choose(iou > best_iou[i], splat<IntVec<T>>(truth), best_truth[i]);
      best_iou[i] = choose(iou > best_iou[i], iou, best_iou[i]);
      peak = choose(iou > peak, iou, peak);
    }
    return peak;
  }

  void match_chunk(const BoxLanes<T>* boxes, int64_t first, int count, T* peaks) const {
    const int vectors = int(ceil_div(count, kLanes<T>));
    Vec<T> best_iou[kChunk / kLanes<T>] = {};
    IntVec<T> best_truth[kChunk / kLanes<T>] = {};
    for (int64_t truth = 0; truth < problem_.truth_count; ++truth) {
      const Vec<T> peak = challenge(truth, boxes, vectors, best_iou, best_truth);
      if (peaks) peaks[truth] = maximum(peaks[truth], reduce_lanes<Reduction::Max>(peak));
    }
    memcpy(static_cast<T*>(problem_.ious) + first, best_iou, count * sizeof(T));
    const MatchProblem problem = problem_;  // A copy, which the stores below cannot alias.
    for (int i = 0; i < count; ++i) {
      problem.matches[first + i] = match_label<T>(problem, best_truth[i / kLanes<T>][i % kLanes<T>],
                                                  best_iou[i / kLanes<T>][i % kLanes<T>], false);
    }
  }

  void promote(const BoxLanes<T>* boxes, int64_t first, int count, const T* peaks,
               const T* highest) const {
    unsigned promoted[kChunk / kLanes<T>] = {};
    const int vectors = int(ceil_div(count, kLanes<T>));
    for (int64_t truth = 0; truth < problem_.truth_count; ++truth) {
      if (peaks[truth] == 0 || peaks[truth] < highest[truth]) continue;
      const BoxLanes<T> lanes = truth_lanes(truth);
      for (int i = 0; i < vectors; ++i) {
        promoted[i] |= lanes_above<true>(as_matched(problem_, plain_iou(lanes, boxes[i])),
                                         splat<Vec<T>>(highest[truth]));
      }
    }
    for (int i = 0; i < vectors; ++i) {
      if (!promoted[i]) continue;
      // The label has replaced the best truth, so that is found again.
      Vec<T> best_iou{};
      IntVec<T> best_truth{};
      for (int64_t truth = 0; truth < problem_.truth_count; ++truth) {
        challenge(truth, boxes + i, 1, &best_iou, &best_truth);
      }
      for (unsigned bits = promoted[i]; bits; bits &= bits - 1) {
        const int lane = __builtin_ctz(bits);
        problem_.matches[first + i * kLanes<T> + lane] = best_truth[lane];
      }
    }
  }

  const MatchProblem& problem_;
  int64_t first_truth_, first_box_, section_size_, sections_;
  Scratch<T> peaks_;
};

template <class T>
void match(const MatchProblem& problem, Runtime& runtime) {
  for (int64_t batch = 0; batch < problem.batch; ++batch) Matcher<T>(problem, batch).run(runtime);
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(MatchProblem, match);

}  // namespace
}  // namespace torchroi
