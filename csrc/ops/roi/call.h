// What the RoIAlign and RoIPool ops share: checking maps and RoIs, and describing them to kernels.
#pragma once

#include "core/checks.h"
#include "core/launch.h"
#include "core/tensors.h"
#include "ops/roi/problem.h"

namespace torchroi {

// One call of a pooling kernel, in either direction.
class RoiCall {
 public:
  // `maps` are the features, or their freshly allocated gradients.
  RoiCall(std::string_view op, const char* maps_name, at::TensorList maps, const Tensor& rois,
          c10::SymIntArrayRef output_size, at::ArrayRef<double> scales);

  Checker check() const { return {op_, maps_name_, maps_[0]}; }
  c10::SymDimVector pooled_sizes() const;
  Tensor new_pooled(at::ScalarType dtype) const { return new_output(pooled_sizes(), rois_, dtype); }

  // Checks the output's gradient, and returns it with evenly spaced bins.
  Tensor upstream(const Tensor& grad) const;

  // Fills in the problem's common part, and returns the arithmetic type. Only for real tensors.
  at::ScalarType describe(RoiProblem& problem, const Tensor& pooled);

  template <class Problem>
  void run(const Problem& problem) const {
    launch(op_, rois_.device(), rois_.scalar_type(), problem);
  }

 private:
  std::string_view op_;
  const char* maps_name_;
  c10::SmallVector<Tensor, kMaxLevels> maps_;
  Tensor rois_;
  c10::SymIntArrayRef output_size_;
  c10::SmallVector<double, kMaxLevels> scales_;
};

bool is_channels_last(const Tensor& map);

// An uninitialised gradient for a map with `grad`'s channels.
Tensor new_map_gradient(std::string_view op, const Tensor& grad, c10::SymInt images,
                        c10::SymInt height, c10::SymInt width, at::ScalarType dtype,
                        bool channels_last);

}  // namespace torchroi
