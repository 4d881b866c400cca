// Hard NMS over images and groups. docs/cpu-boxes.md defines the terms.
//
// A task takes one image. It ranks the boxes by score, sorts the ranking by group, runs GroupNms on
// each group, and merges the survivors back into rank order. Groups do not affect each other, so a
// lone image shares them among threads. One group is sequential, and stays on one thread.
#include "cpu/support/begin_target.h"

#include "cpu/nms/nms_group.h"
#include "geometry/selection.h"

namespace torchroi {
namespace {

// Measured by `python -m benchmarks.box_costs`.
constexpr double kNmsCyclesPerBox = 30;
// Ranking only a head pays if there are this many boxes for each one in the head.
constexpr int64_t kBoxesPerHeadBox = 4;

// The first head has this many boxes for each output, and some spare. Each retry multiplies it.
constexpr int64_t kHeadBoxesPerOutput = 4;
constexpr int64_t kSpareHeadBoxes = 256;
constexpr int64_t kHeadGrowth = 8;

// Small groups are bundled into tasks of about this many boxes, which keeps threads off each
// other's cache lines.
constexpr int64_t kBoxesPerTask = 512;

const Route kPartialRanking("nms_partial_ranking");

// With a small `max_output`, NMS seldom gets far down the ranking, so only its head is sorted.
bool ranks_only_the_head(int64_t head, int64_t count) {
  return head < count && kPartialRanking.taken_if(kBoxesPerHeadBox * head <= count);
}

// About the key of the box at `rank`, which is below `count`, from a sample of the scores.
template <class Score>
auto estimate_key_at(int64_t rank, const Score* scores, int64_t count) {
  constexpr int kRankInSample = 16;
  std::vector<decltype(rank_key(*scores))> sample;
  for (int64_t i = 0; i < count; i += rank / kRankInSample) sample.push_back(rank_key(scores[i]));
  std::nth_element(sample.begin(), sample.begin() + kRankInSample, sample.end());
  return sample[kRankInSample];
}

template <class T>
class ImageNms {
 public:
  template <class Score>
  void run(const NmsProblem& problem, int64_t image, const Score* all_scores, Runtime& runtime) {
    using Key = decltype(rank_key(*all_scores));
    constexpr Key kLastKey = std::numeric_limits<Key>::max();
    const int64_t first = image * problem.count;
    const Score* scores = all_scores + first;
    boxes_ = static_cast<const T*>(problem.boxes) + 4 * first;
    groups_ = problem.groups ? problem.groups + first : nullptr;
    eligible_ = problem.eligible ? problem.eligible + first : nullptr;
    threshold_ = T(problem.iou_threshold);
    limit_ = problem.max_output;

    int64_t* keep = problem.keep + image * limit_;
    int64_t kept = 0;
    for (int64_t head = kHeadBoxesPerOutput * limit_ + kSpareHeadBoxes;; head *= kHeadGrowth) {
      const bool partial = ranks_only_the_head(head, problem.count);
      const Key last_key = partial ? estimate_key_at(head, scores, problem.count) : kLastKey;
      const int64_t count = rank_boxes(scores, problem.count, last_key);
      kept = groups_ ? run_groups(count, keep, runtime) : run_one_group(count, keep);
      if (kept == limit_ || !partial) break;
    }
    std::fill(keep + kept, keep + limit_, -1);
    problem.keep_count[image] = kept;
  }

 private:
  // Fills `ranking_` with the eligible boxes up to `last_key`, best first. Returns their number.
  template <class Score, class Key>
  int64_t rank_boxes(const Score* scores, int64_t count, Key last_key) {
    Entry* ranking = ranking_.reserve(count);
    const bool* eligible = eligible_;
    int64_t size = 0;
    if (!eligible && last_key == std::numeric_limits<Key>::max()) {
      for (; size < count; ++size) ranking[size] = size;
    } else {
      for (int64_t i = 0; i < count; ++i) {
        ranking[size] = i;
        size += (!eligible || eligible[i]) & (rank_key(scores[i]) <= last_key);
      }
    }
    sorter_.sort_by(ranking, size, [=](uint32_t index) { return rank_key(scores[index]); });
    return size;
  }

  TORCHROI_INLINE uint32_t box_at(int64_t rank) const { return index_of(ranking_[rank]); }

  int64_t run_one_group(int64_t count, int64_t* keep) {
    uint32_t* members = members_.reserve(count);
    for (int64_t rank = 0; rank < count; ++rank) members[rank] = box_at(rank);
    const int64_t kept = only_group_.run(boxes_, members, count, threshold_, limit_);
    std::copy_n(members, kept, keep);
    return kept;
  }

  int64_t run_groups(int64_t count, int64_t* keep, Runtime& runtime) {
    if (count == 0) return 0;
    const std::vector<int64_t> starts = sort_by_group(count);
    const int64_t groups = starts.size() - 1;
    const int64_t groups_per_task = ceil_div(groups * kBoxesPerTask, count);
    std::vector<int64_t> kept(groups);
    const auto run_task = [&](int64_t task, GroupNms<T>& solver) {
      const int64_t end = minimum(groups, (task + 1) * groups_per_task);
      for (int64_t group = task * groups_per_task; group < end; ++group) {
        const int64_t size = starts[group + 1] - starts[group];
        kept[group] = solver.run(boxes_, &members_[starts[group]], size, threshold_, limit_);
      }
    };
    const int threads = threads_for(runtime, kNmsCyclesPerBox * count);
    run_tasks_with<GroupNms<T>>(runtime, threads, ceil_div(groups, groups_per_task), run_task);
    return merge_survivors(starts, kept, keep);
  }

  // Fills `members_` and `member_ranks_` group by group, each in rank order. Returns where each
  // group starts, and then `count`.
  std::vector<int64_t> sort_by_group(int64_t count) {
    Entry* ranks = member_ranks_.reserve(count);
    for (int64_t rank = 0; rank < count; ++rank) ranks[rank] = rank;
    sorter_.sort_by(ranks, count, [&](uint32_t rank) { return groups_[box_at(rank)]; });
    uint32_t* members = members_.reserve(count);
    std::vector<int64_t> starts;
    for (int64_t i = 0; i < count; ++i) {
      members[i] = box_at(index_of(ranks[i]));
      if (i == 0 || groups_[members[i]] != groups_[members[i - 1]]) starts.push_back(i);
    }
    starts.push_back(count);
    return starts;
  }

  // Each group's survivors now lead its part of `members_`, still in rank order, so one walk along
  // its ranks finds theirs.
  int64_t merge_survivors(const std::vector<int64_t>& starts, const std::vector<int64_t>& kept,
                          int64_t* keep) {
    const int64_t count = starts.back();
    bool* survives = survives_.reserve(count);
    for (size_t group = 0; group < kept.size(); ++group) {
      const uint32_t* survivor = &members_[starts[group]];
      const uint32_t* end = survivor + kept[group];
      for (int64_t i = starts[group]; i < starts[group + 1]; ++i) {
        const uint32_t rank = index_of(member_ranks_[i]);
        survives[rank] = survivor != end && *survivor == box_at(rank);
        survivor += survives[rank];
      }
    }
    const int64_t limit = limit_;
    int64_t total = 0;
    for (int64_t rank = 0; rank < count && total < limit; ++rank) {
      keep[total] = box_at(rank);
      total += survives[rank];
    }
    return total;
  }

  const T* boxes_;
  const int64_t* groups_;
  const bool* eligible_;
  T threshold_;
  int64_t limit_;
  Scratch<Entry> ranking_;       // box indices, best first
  Scratch<uint32_t> members_;    // box indices, group by group
  Scratch<Entry> member_ranks_;  // the same boxes' ranks
  Scratch<bool> survives_;       // by rank
  Sorter sorter_;
  GroupNms<T> only_group_;
};

template <class T>
void nms(const NmsProblem& problem, Runtime& runtime) {
  const auto run_image = [&](int64_t image, ImageNms<T>& solver) {
    visit_scores(problem, [&](const auto* scores) { solver.run(problem, image, scores, runtime); });
  };
  const int threads = threads_for(runtime, kNmsCyclesPerBox * problem.images * problem.count);
  run_tasks_with<ImageNms<T>>(runtime, threads, problem.images, run_image);
}

TORCHROI_END_TARGET

TORCHROI_REGISTER_KERNEL(NmsProblem, nms);

}  // namespace
}  // namespace torchroi
