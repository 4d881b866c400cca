// How boxes are ranked, decayed and matched.
#pragma once

#include "geometry/iou.h"
#include "ops/match/problem.h"
#include "ops/nms/problem.h"
#include "ops/soft_nms/problem.h"

namespace torchroi {
namespace {

// Integer keys that rise as scores fall. NaN comes last, and -0 ties with 0.
template <class Key, class Score>
TORCHROI_INLINE Key float_rank_key(Score score) {
  constexpr Key kLast = Key(~std::make_unsigned_t<Key>(0) >> 1);
  const Key bits = reinterpret_bits<Key>(score + Score(0));
  return score != score ? kLast : ~(bits < 0 ? bits ^ kLast : bits);
}
TORCHROI_INLINE int32_t rank_key(float score) {
  return float_rank_key<int32_t>(score);
}
TORCHROI_INLINE int64_t rank_key(double score) {
  return float_rank_key<int64_t>(score);
}
TORCHROI_INLINE int64_t rank_key(int64_t score) {
  return ~score;
}

template <class Visitor>
void visit_scores(const NmsProblem& problem, const Visitor& visitor) {
  if (problem.score_dtype == DType::Float32) {
    visitor(static_cast<const float*>(problem.scores));
  } else if (problem.score_dtype == DType::Float64) {
    visitor(static_cast<const double*>(problem.scores));
  } else {
    visitor(static_cast<const int64_t*>(problem.scores));
  }
}

// Soft-NMS multiplies a score by `factor(iou)` if the IoU is above `onset`.
template <class T>
struct Decay {
  bool gaussian;
  T onset, sigma;

  TORCHROI_INLINE explicit Decay(const DecayRule& rule)
      : gaussian(rule.gaussian),
        onset(gaussian ? T(0) : T(rule.iou_threshold)),
        sigma(T(rule.sigma)) {}
  template <class V>
  TORCHROI_INLINE V factor(const V& iou) const {
    return gaussian ? exp(-(iou * iou) / sigma) : T(1) - iou;
  }
  // The derivative of the factor's logarithm.
  template <class V>
  TORCHROI_INLINE V log_slope(const V& iou) const {
    return gaussian ? T(-2) * iou / sigma : T(1) / (iou - T(1));
  }
};

// An IoU or a threshold as matching compares and stores it. Wide integer boxes need float64
// arithmetic, but must match as their float32 IoU matrix would.
template <class V>
TORCHROI_INLINE V as_matched(const MatchProblem& problem, const V& value) {
  return problem.round_to_float32 ? rounded_to_float32(value) : value;
}

// The best truth's index, -1 below the low threshold, or -2 between the two.
template <class T>
TORCHROI_INLINE int64_t match_label(const MatchProblem& problem, int64_t best_truth, T best_iou,
                                    bool promoted) {
  if (problem.truth_count == 0) return -1;
  if (promoted || best_iou >= as_matched(problem, T(problem.high_threshold))) return best_truth;
  return best_iou < as_matched(problem, T(problem.low_threshold)) ? -1 : -2;
}

}  // namespace
}  // namespace torchroi
