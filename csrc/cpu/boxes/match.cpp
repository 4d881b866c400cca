// Matching boxes to ground truths without storing the IoU matrix.
//
// The boxes are cut into sections, and each thread takes a run of those. A section is read in
// chunks that stay in the L1 cache, with boxes in the lanes, while every truth passes over them.
//
// Low-quality matches need each truth's highest IoU with any box. So the first pass records each
// section's highest, its peak, and a second pass searches again only where a peak is the highest.
#include "cpu/support/begin_target.h"

#include "cpu/boxes/box_lanes.h"
#include "cpu/support/tasks.h"
#include "geometry/selection.h"

namespace torchroi {
namespace {

// Measured by `python -m benchmarks.box_costs`.
constexpr double kMatchCyclesPerBox = 4;
constexpr double kMatchCyclesPerVector = 8;  // of IoUs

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
    const double cycles_per_box = kMatchCyclesPerBox + kMatchCyclesPerVector * truths / kLanes<T>;
    const int threads = threads_for(runtime, problem_.box_count * cycles_per_box);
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
  static constexpr int kChunk = 256;        // boxes
  static constexpr int kMostSections = 64;  // bounds the memory for peaks

  // The first pass if `highest` is null, and otherwise the second.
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

  // Makes `truth` the best of each box that overlaps it more than any before, and returns each
  // lane's highest IoU with it. NaN fails every comparison, and so counts as no overlap.
  TORCHROI_INLINE Vec<T> update_best(int64_t truth, const BoxLanes<T>* boxes, int vectors,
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
      const Vec<T> peak = update_best(truth, boxes, vectors, best_iou, best_truth);
      if (peaks) peaks[truth] = maximum(peaks[truth], reduce_lanes<Reduction::Max>(peak));
    }
    memcpy(static_cast<T*>(problem_.ious) + first, best_iou, count * sizeof(T));
    const MatchProblem problem = problem_;  // A copy, which the stores below cannot alias.
    for (int i = 0; i < count; ++i) {
      problem.matches[first + i] = match_label<T>(problem, best_truth[i / kLanes<T>][i % kLanes<T>],
                                                  best_iou[i / kLanes<T>][i % kLanes<T>], false);
    }
  }

  // Gives its best truth to each box that attains some truth's highest IoU.
  void promote(const BoxLanes<T>* boxes, int64_t first, int count, const T* peaks,
               const T* highest) const {
    unsigned promoted[kChunk / kLanes<T>] = {};
    const int vectors = int(ceil_div(count, kLanes<T>));
    for (int64_t truth = 0; truth < problem_.truth_count; ++truth) {
      if (peaks[truth] == 0 || peaks[truth] < highest[truth]) continue;
      const BoxLanes<T> lanes = truth_lanes(truth);
      for (int i = 0; i < vectors; ++i) {
        const Vec<T> iou = as_matched(problem_, plain_iou(lanes, boxes[i]));
        promoted[i] |= lanes_above<true>(iou, splat<Vec<T>>(highest[truth]));
      }
    }
    for (int i = 0; i < vectors; ++i) {
      if (!promoted[i]) continue;
      // The label has replaced the best truth, so that is found again.
      Vec<T> best_iou{};
      IntVec<T> best_truth{};
      for (int64_t truth = 0; truth < problem_.truth_count; ++truth) {
        update_best(truth, boxes + i, 1, &best_iou, &best_truth);
      }
      for (unsigned bits = promoted[i]; bits; bits &= bits - 1) {
        const int lane = __builtin_ctz(bits);
        problem_.matches[first + i * kLanes<T> + lane] = best_truth[lane];
      }
    }
  }

  const MatchProblem& problem_;
  int64_t first_truth_, first_box_, section_size_, sections_;
  Scratch<T> peaks_;  // [sections + 1, truths]; the last row is the highest of the others
};

template <class T>
void match(const MatchProblem& problem, Runtime& runtime) {
  for (int64_t batch = 0; batch < problem.batch; ++batch) Matcher<T>(problem, batch).run(runtime);
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(MatchProblem, match);

}  // namespace
}  // namespace torchroi
