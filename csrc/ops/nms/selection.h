// What hard and soft NMS share: their common arguments, and results of variable length.
#pragma once

#include <cstring>

#include "core/checks.h"
#include "core/tensors.h"

namespace torchroi {

struct Selection {
  const char* op;
  const Tensor &boxes, &scores;
  const std::optional<Tensor>& groups;
  std::optional<double> iou_threshold, score_threshold;
  std::optional<c10::SymInt> max_output;

  Checker check(int64_t rank) const {
    const Checker check(op, "boxes", boxes);
    check.rows("boxes", boxes, rank == 2 ? "[N, 4]" : "[B, N, 4]", 4, rank, rank);
    check.per_box("scores", scores, boxes);
    if (groups) check.per_box("idxs", *groups, boxes);
    check.require(iou_threshold.value_or(0) >= 0, "iou_threshold", "a number, at least 0",
                  iou_threshold.value_or(0));
    check.number("score_threshold", score_threshold);
    const int64_t limit = max_output.value_or(0).maybe_as_int().value_or(0);
    check.require(limit >= 0, "max_output", "at least 0", limit);
    if (!boxes.is_meta()) check.box_count("boxes", boxes.size(-2));
    return check;
  }

  int64_t most_kept() const {
    return std::min(boxes.size(0), max_output.value_or(kMaxBoxes).expect_int());
  }
};

// Equal ids give equal integers, whatever their dtype. All NaN ids are one group.
inline Tensor group_ids(const Tensor& groups) {
  if (!groups.defined()) return groups;
  if (!groups.is_floating_point()) return packed(groups, at::kLong);
  // Adding 0 turns -0 into 0. No other id has the bits of -1, which are a NaN's.
  const Tensor ids = groups.detach().to(arithmetic_type(groups)).add(0.0).contiguous();
  const Tensor bits = ids.view(ids.scalar_type() == at::kDouble ? at::kLong : at::kInt);
  return bits.masked_fill(ids.isnan(), -1).to(at::kLong);
}

// Room for a kernel to write up to `most` indices, and then how many it wrote.
class KeptIndices {
 public:
  KeptIndices(const Tensor& like, int64_t most)
      : most_(most), room_(new_output({most + 1}, like, at::kLong)) {}

  int64_t* indices() const { return room_.data_ptr<int64_t>(); }
  int64_t* count() const { return indices() + most_; }

  // On CUDA, reading the count is the one time that the host waits for the device.
  Tensor result() const {
    return first_of(room_, room_.is_cpu() ? *count() : room_[most_].item<int64_t>());
  }

  // A copy, since a view would keep all the room alive.
  static Tensor first_of(const Tensor& values, int64_t count) {
    if (!values.is_cpu()) return values.narrow(0, 0, count).clone();
    const Tensor copy = new_output({count}, values, values.scalar_type());
    if (count > 0) memcpy(copy.data_ptr(), values.const_data_ptr(), copy.nbytes());
    return copy;
  }

 private:
  int64_t most_;
  Tensor room_;
};

}  // namespace torchroi
