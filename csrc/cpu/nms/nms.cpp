// Hard NMS over images and groups.
#include "cpu/support/begin_target.h"

#include "cpu/nms/nms_group.h"
#include "geometry/selection.h"

namespace torchroi {
namespace {

template <class T>
class ImageNms {
 public:
  template <class Score>
  void run(const NmsProblem& problem, int64_t image, const Score* all_scores, Runtime& runtime) {
    const int64_t first = image * problem.count, limit = problem.max_output;
    const Score* scores = all_scores + first;
    const bool* eligible = problem.eligible ? problem.eligible + first : nullptr;
    boxes_ = static_cast<const T*>(problem.boxes) + 4 * first;
    groups_ = problem.groups ? problem.groups + first : nullptr;
    threshold_ = T(problem.iou_threshold);
    int64_t* keep = problem.keep + image * limit;
    Entry* order = order_.reserve(problem.count);
    int64_t kept = 0;
    // Early stops seldom reach far down the ranking, so at first only its head is sorted.
    for (int64_t head = 4 * limit + 256;; head *= 8) {
      const auto cutoff = key_of_rank(scores, problem.count, head);
      int64_t count = 0;
      if (!eligible && cutoff == std::numeric_limits<decltype(cutoff)>::max()) {
        for (; count < problem.count; ++count) order[count] = count;
      } else {
        for (int64_t i = 0; i < problem.count; ++i) {
          order[count] = i;
          count += (!eligible || eligible[i]) & (rank_key(scores[i]) <= cutoff);
        }
      }
      sorter_.sort_by(order, count, [=](uint32_t number) { return rank_key(scores[number]); });
      kept = groups_ ? run_groups(count, limit, keep, runtime) : run_single(count, limit, keep);
      if (kept == limit || 4 * head > problem.count) break;
    }
    std::fill(keep + kept, keep + limit, -1);
    problem.keep_count[image] = kept;
  }

 private:
  // Estimated from a sample; the highest key if that rank is not near the top.
  template <class Score>
  auto key_of_rank(const Score* scores, int64_t count, int64_t rank) {
    using Key = decltype(rank_key(*scores));
    if (4 * rank > count) return std::numeric_limits<Key>::max();
    constexpr int kRankInSample = 16;
    std::vector<Key> sample;
    for (int64_t i = 0; i < count; i += rank / kRankInSample) sample.push_back(rank_key(scores[i]));
    std::nth_element(sample.begin(), sample.begin() + kRankInSample, sample.end());
    return sample[kRankInSample];
  }

  int64_t run_single(int64_t count, int64_t limit, int64_t* keep) {
    uint32_t* ranked = ranked_.reserve(count);
    for (int64_t i = 0; i < count; ++i) ranked[i] = number_of(order_[i]);
    const int64_t kept = group_.run(boxes_, ranked, count, threshold_, limit);
    std::copy_n(ranked, kept, keep);
    return kept;
  }

  int64_t run_groups(int64_t count, int64_t limit, int64_t* keep, Runtime& runtime) {
    if (count == 0) return 0;
    Entry* grouped = grouped_.reserve(count);
    for (int64_t rank = 0; rank < count; ++rank) grouped[rank] = rank;
    const auto group_of = [&](uint32_t rank) { return groups_[number_of(order_[rank])]; };
    sorter_.sort_by(grouped, count, group_of);
    uint32_t* ranked = ranked_.reserve(count);
    std::vector<int64_t> starts;
    for (int64_t i = 0; i < count; ++i) {
      ranked[i] = number_of(order_[number_of(grouped[i])]);
      if (i == 0 || groups_[ranked[i]] != groups_[ranked[i - 1]]) starts.push_back(i);
    }
    starts.push_back(count);
    std::vector<int64_t> survivors(starts.size() - 1);
    // Tasks of several small groups keep threads off each other's cache lines.
    const int64_t groups = survivors.size(), per_task = ceil_div(groups * 512, count);
    const auto run_task = [&](int64_t task, GroupNms<T>& solver) {
      for (int64_t group = task * per_task; group < minimum(groups, (task + 1) * per_task);
           ++group) {
        const int64_t size = starts[group + 1] - starts[group];
        survivors[group] = solver.run(boxes_, ranked + starts[group], size, threshold_, limit);
      }
    };
    run_tasks_with<GroupNms<T>>(runtime, threads_for(runtime, 30.0 * count),
                                ceil_div(groups, per_task), run_task);
    // Each group's survivors are a subsequence of its members.
    bool* survives = survives_.reserve(count);
    for (int64_t group = 0; group < groups; ++group) {
      const uint32_t *next = ranked + starts[group], *end = next + survivors[group];
      for (int64_t i = starts[group]; i < starts[group + 1]; ++i) {
        const uint32_t rank = number_of(grouped[i]);
        survives[rank] = next != end && *next == number_of(order_[rank]);
        next += survives[rank];
      }
    }
    int64_t kept = 0;
    for (int64_t rank = 0; rank < count && kept < limit; ++rank) {
      keep[kept] = number_of(order_[rank]);
      kept += survives[rank];
    }
    return kept;
  }

  const T* boxes_;
  const int64_t* groups_;
  T threshold_;
  Scratch<Entry> order_, grouped_;
  Scratch<uint32_t> ranked_;
  Scratch<bool> survives_;
  Sorter sorter_;
  GroupNms<T> group_;
};

template <class T>
void nms(const NmsProblem& problem, Runtime& runtime) {
  const int threads = threads_for(runtime, 30.0 * problem.images * problem.count);
  run_tasks_with<ImageNms<T>>(
      runtime, threads, problem.images, [&](int64_t image, ImageNms<T>& solver) {
        visit_scores(problem,
                     [&](const auto* scores) { solver.run(problem, image, scores, runtime); });
      });
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(NmsProblem, nms);

}  // namespace
}  // namespace torchroi
