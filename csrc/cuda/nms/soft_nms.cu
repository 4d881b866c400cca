// Soft-NMS. Each pick depends on the one before, so a single block does it all, with one barrier a
// pick. A thread owns every 1,024th box: it decays their scores by the last pick and finds the best
// of them. Each warp then finds its best by shuffles, and after the barrier the best of the warps'.
#include "cuda/support/launch.cuh"
#include "geometry/selection.h"

namespace torchroi {
namespace {

template <class T>
struct SoftNms {
  static constexpr int kThreads = kWarp * kWarp;
  struct Pick {
    T score;
    int index;
  };
  // Picks alternate between two rows, so that none is overwritten while a slow warp reads it.
  struct Shared {
    Pick best[2][kWarp];
  };
  SoftNmsProblem problem;
  T* scores;  // -inf once a box has left

  // The lowest index wins a tie.
  static TORCHROI_DEVICE Pick warp_best(Pick own) {
    const T score = warp_max(own.score);
    return {score, warp_min(own.score == score ? own.index : INT32_MAX)};
  }

  TORCHROI_DEVICE void operator()(int64_t, Shared& shared) const {
    const T gone = T(-INFINITY);
    const T floor = T(problem.score_threshold);
    const Decay<T> decay(problem.decay);
    const int count = int(problem.count);
    for (int i = thread_index(); i < count; i += kThreads) {
      const T score = static_cast<const T*>(problem.scores)[i];
      scores[i] = score > floor ? score : gone;
    }
    Box<T> last{};  // At first an empty box, which decays nothing.
    int last_index = -1;
    int64_t last_group = 0;
    int kept = 0;
    for (; kept < problem.max_output; ++kept) {
      Pick best{gone, 0};
      for (int i = thread_index(); i < count; i += kThreads) {
        T score = scores[i];
        if (score == gone) continue;
        const T iou = iou_or_zero(last, read_box<T>(problem.boxes, i));
        if (i == last_index) {
          score = gone;
          scores[i] = score;
        } else if (iou > decay.onset && (!problem.groups || problem.groups[i] == last_group)) {
          score *= decay.factor(iou);
          score = score > floor ? score : gone;
          scores[i] = score;
        }
        if (score > best.score) best = {score, i};
      }
      best = warp_best(best);
      if (lane_index() == 0) shared.best[kept % 2][warp_index()] = best;
      __syncthreads();
      best = warp_best(shared.best[kept % 2][lane_index()]);
      if (best.score == gone) break;
      if (thread_index() == 0) {
        problem.keep[kept] = best.index;
        static_cast<T*>(problem.keep_scores)[kept] = best.score;
      }
      last_index = best.index;
      last = read_box<T>(problem.boxes, last_index);
      if (problem.groups) last_group = problem.groups[last_index];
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
