// Matching. A thread takes one box, and tests it against every ground truth. A block reads the
// truths into shared memory, 256 at a time. So the matrix of IoUs is never stored.
//
// Low-quality matches need each truth's peak, its highest IoU with any box. A first launch finds
// the peaks: across a warp by shuffles, then across warps and blocks by atomics. The second
// computes the same IoUs again, and promotes the boxes that reach a peak.
#include "cuda/support/launch.cuh"
#include "geometry/selection.h"

namespace torchroi {
namespace {

// The bits of non-negative floats rise with their values, so an integer atomic finds their maximum.
template <class T>
using PeakBits = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;

template <class T, bool FindPeaks>
struct Match {
  static constexpr int kThreads = 256;
  struct Shared {
    Box<T> truths[kThreads];
    PeakBits<T> peaks[kThreads];
  };
  MatchProblem problem;
  PeakBits<T>* peaks;  // [batch, truth_count]; null without low-quality matches

  TORCHROI_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int64_t blocks = ceil_div(problem.box_count, kThreads);
    const int64_t batch = block / blocks;
    const int64_t number = block % blocks * kThreads + thread_index();
    const int64_t index = batch * problem.box_count + number;
    const bool active = number < problem.box_count;
    const Box<T> box = active ? read_box<T>(problem.boxes, index) : Box<T>{};
    T best_iou = 0;
    int64_t best_truth = 0;
    bool promoted = false;
    for (int64_t first = 0; first < problem.truth_count; first += kThreads) {
      const int count = int(minimum<int64_t>(kThreads, problem.truth_count - first));
      const int64_t own = batch * problem.truth_count + first + thread_index();
      if (thread_index() < count) {
        shared.truths[thread_index()] = read_box<T>(problem.truths, own);
        shared.peaks[thread_index()] = FindPeaks || !peaks ? 0 : peaks[own];
      }
      __syncthreads();
      for (int i = 0; i < count; ++i) {
        const T iou = as_matched(problem, iou_or_zero(shared.truths[i], box));
        if constexpr (FindPeaks) {
          if (!__any_sync(kAllLanes, iou > 0)) continue;
          const T peak = warp_max(iou);
          if (lane_index() == 0) atomicMax(&shared.peaks[i], reinterpret_bits<PeakBits<T>>(peak));
        } else {
          if (iou > best_iou) {
            best_iou = iou;
            best_truth = first + i;
          }
          promoted |= iou > 0 && reinterpret_bits<PeakBits<T>>(iou) == shared.peaks[i];
        }
      }
      __syncthreads();
      if (FindPeaks && thread_index() < count && shared.peaks[thread_index()] != 0) {
        atomicMax(&peaks[own], shared.peaks[thread_index()]);
      }
    }
    if (FindPeaks || !active) return;
    problem.matches[index] = match_label(problem, best_truth, best_iou, promoted);
    static_cast<T*>(problem.ious)[index] = best_iou;
  }
};

template <class T>
void match(const MatchProblem& problem, Runtime& runtime) {
  const int64_t blocks = problem.batch * ceil_div(problem.box_count, Match<T, true>::kThreads);
  const int64_t truths = problem.batch * problem.truth_count;
  PeakBits<T>* peaks = nullptr;
  if (problem.allow_low_quality && truths > 0) {
    peaks = runtime.allocate<PeakBits<T>>(truths);
    fill_bytes(runtime, peaks, 0, truths * sizeof(T));
    launch(runtime, Match<T, true>{problem, peaks}, blocks);
  }
  launch(runtime, Match<T, false>{problem, peaks}, blocks);
}

TORCHROI_REGISTER_KERNEL(MatchProblem, match);

}  // namespace
}  // namespace torchroi
