// Soft-NMS in one block. Each thread owns every 1024th box; a round decays them by the last pick
// and finds the next.
#include "cuda/support/launch.cuh"
#include "geometry/selection.h"

namespace torchroi {
namespace {

template <class T>
struct SoftNms {
  static constexpr int kThreads = kWarp * kWarp;
  struct Pick {
    T score;
    int number;
  };
  // Rounds alternate between two rows, so that one barrier a round is enough.
  struct Shared {
    Pick best[2][kWarp];
  };
  SoftNmsProblem problem;
  T* scores;  // -inf once a box has left

  static TORCHROI_DEVICE Pick warp_best(Pick own) {
    const T score = warp_max(own.score);
    return {score, -warp_max(own.score == score ? -own.number : -INT32_MAX)};
  }

  TORCHROI_DEVICE void operator()(int64_t, Shared& shared) const {
    const T gone = T(-INFINITY), floor = T(problem.score_threshold);
    const Decay<T> decay(problem.decay);
    const int count = int(problem.count);
    for (int i = thread_index(); i < count; i += kThreads) {
      const T score = static_cast<const T*>(problem.scores)[i];
      scores[i] = score > floor ? score : gone;
    }
    Box<T> last{};  // At first an empty box, which decays nothing.
    int last_number = -1, kept = 0;
    int64_t last_group = 0;
    for (; kept < problem.max_output; ++kept) {
      Pick best{gone, 0};
      for (int i = thread_index(); i < count; i += kThreads) {
        T score = scores[i];
        if (score == gone) continue;
        const T iou = iou_or_zero(last, read_box<T>(problem.boxes, i));
        if (i == last_number) {
          scores[i] = score = gone;
        } else if (iou > decay.onset && (!problem.groups || problem.groups[i] == last_group)) {
          score *= decay.factor(iou);
          scores[i] = score = score > floor ? score : gone;
        }
        if (score > best.score) best = {score, i};
      }
      best = warp_best(best);
      if (lane_index() == 0) shared.best[kept % 2][warp_index()] = best;
      __syncthreads();
      best = warp_best(shared.best[kept % 2][lane_index()]);
      if (best.score == gone) break;
      if (thread_index() == 0)
        problem.keep[kept] = best.number, static_cast<T*>(problem.keep_scores)[kept] = best.score;
      last_number = best.number, last = read_box<T>(problem.boxes, last_number);
      if (problem.groups) last_group = problem.groups[last_number];
    }
    if (thread_index() == 0) *problem.keep_count = kept;
  }
};

template <class T>
void soft_nms(const SoftNmsProblem& problem, Runtime& runtime) {
  launch(runtime, SoftNms<T>{problem, runtime.allocate<T>(problem.count)}, 1);
}

TORCHROI_REGISTER_KERNEL(SoftNmsProblem, soft_nms);

}  // namespace
}  // namespace torchroi
