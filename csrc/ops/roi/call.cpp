#include "ops/roi/call.h"

namespace torchroi {

RoiCall::RoiCall(std::string_view op, const char* maps_name, at::TensorList maps,
                 const Tensor& rois, c10::SymIntArrayRef output_size, at::ArrayRef<double> scales)
    : op_(op),
      maps_name_(maps_name),
      maps_(maps.begin(), maps.end()),
      rois_(rois),
      output_size_(output_size),
      scales_(scales.begin(), scales.end()) {
  TORCH_CHECK(!maps.empty() && maps.size() <= kMaxLevels, op, ": ", maps_name, " must have 1 to ",
              kMaxLevels, " levels, got ", maps.size());
  const Checker check = this->check();
  for (const Tensor& map : maps) {
    check.real(maps_name, map);
    check.require_shape(map.dim() == 4, maps_name, "[B, C, H, W]", map);
    check.shape(maps_name, map,
                {maps[0].sym_size(0), maps[0].sym_size(1), map.sym_size(2), map.sym_size(3)});
    if (map.is_meta()) continue;
    check.sides(maps_name, map.sizes().slice(2), 1);
    check.require(map.size(0) <= kMaxSide, maps_name, "a batch of at most 2^24", map.size(0));
  }
  check.rows("boxes", rois, "[K, 5], or be a list of [L, 4]", 5, 2, 2);
  if (!rois.is_meta()) {
    check.box_count("boxes", rois.size(0));
    check.can_index("boxes", rois, maps[0].size(0), "images");
  }
  const auto fits = [](const c10::SymInt& size) {
    const int64_t side = size.maybe_as_int().value_or(1);
    return side >= 1 && side <= (1 << 16);
  };
  check.require(output_size.size() == 2 && fits(output_size[0]) && fits(output_size[1]),
                "output_size", "an int or a pair, from 1 to 65536", output_size);
  check.require(scales.size() == maps.size(), "scales", "one for each level", scales);
  for (const double scale : scales)
    check.require(std::isfinite(scale), "spatial_scale", "finite", scale);
}

c10::SymDimVector RoiCall::pooled_sizes() const {
  return {rois_.sym_size(0), maps_[0].sym_size(1), output_size_[0], output_size_[1]};
}

Tensor RoiCall::upstream(const Tensor& grad) const {
  check().shape("grad", grad, pooled_sizes());
  check().floating("grad", grad.scalar_type());
  if (grad.is_meta()) return grad;
  const bool even =
      grad.size(2) == 1 || grad.size(3) == 1 || grad.stride(2) == grad.size(3) * grad.stride(3);
  return even ? grad : grad.contiguous();
}

at::ScalarType RoiCall::describe(RoiProblem& problem, const Tensor& pooled) {
  at::ScalarType arithmetic = arithmetic_type(pooled);
  for (size_t level = 0; level < maps_.size(); ++level) {
    const Tensor& map = maps_[level];
    if (map.scalar_type() == at::kDouble) arithmetic = at::kDouble;
    // A dimension of size 1 may have any stride, so these follow from the dimensions around it.
    const int64_t column_stride = map.size(3) > 1   ? map.stride(3)
                                  : map.size(2) > 1 ? map.stride(2)
                                                    : 1;
    problem.levels[level] = {const_cast<void*>(map.const_data_ptr()),
                             dtype_of(map.scalar_type()),
                             int(map.size(2)),
                             int(map.size(3)),
                             map.stride(0),
                             map.stride(1),
                             map.stride(2),
                             column_stride,
                             scales_[level],
                             0};
  }
  rois_ = packed(rois_, arithmetic);
  problem.index_name = op_ == "crop_masks" ? "mask_indices" : "the image index of boxes";
  problem.level_count = int(maps_.size());
  problem.images = maps_[0].size(0);
  problem.channels = maps_[0].size(1);
  problem.rois = rois_.const_data_ptr();
  problem.roi_count = rois_.size(0);
  problem.bin_rows = int(output_size_[0].expect_int());
  problem.bin_columns = int(output_size_[1].expect_int());
  problem.pooled = {const_cast<void*>(pooled.const_data_ptr()), dtype_of(pooled.scalar_type()),
                    pooled.stride(0), pooled.stride(1), pooled.stride(pooled.size(3) > 1 ? 3 : 2)};
  return arithmetic;
}

bool is_channels_last(const Tensor& map) {
  return map.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
}

Tensor new_map_gradient(std::string_view op, const Tensor& grad, c10::SymInt images,
                        c10::SymInt height, c10::SymInt width, at::ScalarType dtype,
                        bool channels_last) {
  const Checker check(op, "grad", grad);
  check.require_shape(grad.dim() == 4, "grad", "[K, C, h, w]", grad);
  check.floating("grad", grad.scalar_type());
  return new_output({images, grad.sym_size(1), height, width}, grad, dtype,
                    channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous);
}

}  // namespace torchroi
