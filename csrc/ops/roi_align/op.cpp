// roi_align, multiscale_roi_align and crop_masks, which are all cases of `_roi_align`.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/eye.h>

#include "core/registration.h"
#include "geometry/levels.h"
#include "ops/roi/call.h"
#include "ops/roi_align/derivatives.h"
#include "ops/roi_align/problem.h"

namespace torchroi::roi_align_op {
namespace {

// Every op with a kernel here ends with these arguments. `op` is the public name, for messages.
constexpr char kAlignOptions[] =
    "SymInt[2] output_size, float[] scales, int sampling_ratio, bool aligned, float "
    "canonical_scale, "
    "float canonical_level, str op";
#define TORCHROI_ALIGN_PARAMETERS                                                       \
  c10::SymIntArrayRef output_size, at::ArrayRef<double> scales, int64_t sampling_ratio, \
      bool aligned, double canonical_scale, double canonical_level, std::string_view op
#define TORCHROI_ALIGN_ARGUMENTS \
  output_size, scales, sampling_ratio, aligned, canonical_scale, canonical_level, op

constexpr double kCanonicalScale = 224, kCanonicalLevel = 4;

const char* maps_name(std::string_view op) {
  return op == "roi_align" ? "input" : op == "crop_masks" ? "masks" : "features";
}

// Dtypes travel as plain numbers, since torch 2.11's AOTInductor garbles ScalarType arguments.
at::ScalarType floating_type(const Checker& check, const char* name, int64_t number) {
  check.require(number >= 0 && number < int64_t(at::ScalarType::Undefined), name,
                "a ScalarType's number", number);
  check.floating(name, at::ScalarType(number));
  return at::ScalarType(number);
}

template <class Problem = RoiAlignProblem>
class AlignCall : public RoiCall {
 public:
  AlignCall(at::TensorList maps, const Tensor& rois, TORCHROI_ALIGN_PARAMETERS)
      : RoiCall(op, maps_name(op), maps, rois, output_size, scales) {
    const Checker check = this->check();
    const bool masks = op == "crop_masks";
    for (const Tensor& map : maps) {
      const at::ScalarType dtype = map.scalar_type();
      if (masks && (dtype == at::kBool || dtype == at::kByte)) continue;
      check.require(!masks || map.is_floating_point(), "masks", "bool, uint8 or floating point",
                    dtype);
      check.floating(maps_name(op), dtype);
    }
    check.require(sampling_ratio <= 1024, "sampling_ratio", "at most 1024", sampling_ratio);
    check.require(canonical_scale > 0 && std::isfinite(canonical_scale), "canonical_scale",
                  "finite and above 0", canonical_scale);
    check.require(std::isfinite(canonical_level), "canonical_level", "finite", canonical_level);
    problem.sampling_ratio = int(std::max<int64_t>(sampling_ratio, 0));
    problem.aligned = aligned;
    problem.cap_at_one = masks;
    const std::vector<double> all_scales = scales.vec();
    for (const double scale : scales) {
      check.require(scale > 0 || scales.size() == 1, "scales", "above 0", scales);
      min_areas_.push_back(level_min_area(scale, all_scales, canonical_scale, canonical_level));
    }
  }

  at::ScalarType describe(const Tensor& pooled) {
    const at::ScalarType arithmetic = RoiCall::describe(problem, pooled);
    for (size_t level = 0; level < min_areas_.size(); ++level)
      problem.levels[level].min_area = min_areas_[level];
    return arithmetic;
  }

  void run_moving(MovingAxis axis, const Tensor& velocities) {
    problem.moving_axis = axis;
    problem.velocities = velocities.const_data_ptr();
    run(problem);
  }

  Problem problem{};

 private:
  c10::SmallVector<double, kMaxLevels> min_areas_;
};

Tensor align(at::TensorList features, const Tensor& rois, int64_t dtype_number,
             TORCHROI_ALIGN_PARAMETERS) {
  AlignCall call(features, rois, TORCHROI_ALIGN_ARGUMENTS);
  const at::ScalarType dtype = floating_type(call.check(), "dtype", dtype_number);
  Tensor output = call.new_pooled(dtype);
  if (output.is_meta() || output.numel() == 0) return output;
  call.describe(output);
  call.run(call.problem);
  return output;
}

Tensors align_backward(const Tensor& grad, const Tensor& rois, c10::SymInt images,
                       c10::SymIntArrayRef sizes, at::IntArrayRef dtypes,
                       const c10::List<bool>& channels_last, TORCHROI_ALIGN_PARAMETERS) {
  TORCH_CHECK(sizes.size() == 2 * dtypes.size() && channels_last.size() == dtypes.size(), op,
              ": sizes, dtypes and channels_last must describe the same levels, got ", sizes.size(),
              ", ", dtypes.size(), " and ", channels_last.size(), " entries");
  Tensors grads;
  for (size_t level = 0; level < dtypes.size(); ++level) {
    grads.push_back(new_map_gradient(op, grad, images, sizes[2 * level], sizes[2 * level + 1],
                                     floating_type({op, "grad", grad}, "dtypes", dtypes[level]),
                                     channels_last[level]));
  }
  AlignCall<RoiAlignBackwardProblem> call(grads, rois, TORCHROI_ALIGN_ARGUMENTS);
  const Tensor upstream = call.upstream(grad);
  if (grad.is_meta() || grads[0].numel() == 0) return grads;
  call.describe(upstream);
  call.run(call.problem);
  return grads;
}

// The output's tangent, given that of the RoIs.
Tensor align_box_tangent(at::TensorList features, const Tensor& rois, const Tensor& tangent,
                         int64_t dtype_number, TORCHROI_ALIGN_PARAMETERS) {
  AlignCall call(features, rois, TORCHROI_ALIGN_ARGUMENTS);
  const at::ScalarType dtype = floating_type(call.check(), "dtype", dtype_number);
  call.check().shape("tangent", tangent, rois.sym_sizes());
  Tensor along_x = call.new_pooled(dtype);
  if (along_x.is_meta() || along_x.numel() == 0) return along_x;
  const Tensor along_y = call.new_pooled(dtype);
  const Tensor velocities = packed(tangent.narrow(1, 1, 4), call.describe(along_x));
  call.run_moving(MovingAxis::X, velocities);
  call.describe(along_y);
  call.run_moving(MovingAxis::Y, velocities);
  return along_x.add_(along_y);
}

// Each coordinate's gradient is the dot product of `grad` with the output's derivative by it, which
// the forward kernel takes without storing that derivative.
Tensor align_box_backward(at::TensorList features, const Tensor& rois, const Tensor& grad,
                          TORCHROI_ALIGN_PARAMETERS) {
  AlignCall call(features, rois, TORCHROI_ALIGN_ARGUMENTS);
  call.check().floating("boxes", rois.scalar_type());
  const Tensor upstream = call.upstream(grad);
  Tensor result = new_output(rois.sym_sizes(), rois, rois.scalar_type());
  if (grad.is_meta()) return result;
  result.zero_();
  if (grad.numel() == 0) return result;
  const Tensor dots = new_output({4, grad.size(0), grad.size(1)}, grad, call.describe(upstream));
  const Tensor units =
      at::eye(4, dots.options()).unsqueeze(1).expand({4, grad.size(0), 4}).contiguous();
  for (int64_t coordinate = 0; coordinate < 4; ++coordinate) {
    call.problem.dots = dots[coordinate].data_ptr();
    call.run_moving(coordinate % 2 ? MovingAxis::Y : MovingAxis::X, units[coordinate]);
  }
  result.narrow(1, 1, 4).copy_(dots.sum(2).t());
  return result;
}

Tensor call_align(at::TensorList features, const Tensor& rois, at::ScalarType dtype,
                  TORCHROI_ALIGN_PARAMETERS) {
  static const auto kernel = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("torchroi::_roi_align", "")
                                 .typed<decltype(align)>();
  // Autograd boxes the arguments, which is a third of a small call's time.
  std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
  if (can_skip_autograd(features) && can_skip_autograd(rois)) below_autograd.emplace();
  return kernel.call(features, rois, int64_t(dtype), TORCHROI_ALIGN_ARGUMENTS);
}

Tensor roi_align(const Tensor& input, const Tensor& boxes, c10::SymIntArrayRef output_size,
                 double spatial_scale, int64_t sampling_ratio, bool aligned) {
  Checker("roi_align", "input", input).real("boxes", boxes);
  return call_align(input, boxes, input.scalar_type(), output_size, spatial_scale, sampling_ratio,
                    aligned, kCanonicalScale, kCanonicalLevel, "roi_align");
}

Tensor multiscale_roi_align(at::TensorList features, const Tensor& boxes,
                            c10::SymIntArrayRef output_size, at::ArrayRef<double> scales,
                            int64_t sampling_ratio, bool aligned, double canonical_scale,
                            double canonical_level) {
  constexpr char kOp[] = "multiscale_roi_align";
  TORCH_CHECK(!features.empty(), kOp, ": features must have 1 to ", kMaxLevels, " levels, got 0");
  const Checker check(kOp, "features", features[0]);
  for (const double scale : scales)
    check.require(scale > 0 && std::isfinite(scale), "scales", "finite and above 0", scales);
  return call_align(features, boxes, features[0].scalar_type(), output_size, scales, sampling_ratio,
                    aligned, canonical_scale, canonical_level, kOp);
}

Tensor crop_masks(const Tensor& masks, const Tensor& boxes, const Tensor& mask_indices,
                  c10::SymIntArrayRef output_size, bool aligned) {
  const Checker check("crop_masks", "masks", masks);
  check.require_shape(masks.dim() == 3, "masks", "[G, H, W]", masks);
  check.rows("boxes", boxes, "[K, 4]", 4, 2, 2);
  check.per_box("mask_indices", mask_indices, boxes);
  check.can_index("mask_indices", mask_indices, masks.sym_size(0).maybe_as_int().value_or(0),
                  "masks");
  const at::ScalarType wide = arithmetic_type(masks, boxes);
  const Tensor rois =
      at::cat({converted(mask_indices, wide).unsqueeze(1), converted(boxes, wide)}, 1);
  return call_align(masks.unsqueeze(1), rois, arithmetic_type(boxes), output_size, 1.0, -1, aligned,
                    kCanonicalScale, kCanonicalLevel, "crop_masks")
      .squeeze(1);
}

TORCH_LIBRARY_FRAGMENT(torchroi, library) {
  define_composite(
      library,
      "roi_align(Tensor input, Tensor boxes, SymInt[2] output_size, float spatial_scale=1.0, "
      "int sampling_ratio=-1, bool aligned=False) -> Tensor",
      roi_align);
  define_composite(library,
                   "multiscale_roi_align(Tensor[] features, Tensor boxes, SymInt[2] output_size, "
                   "float[] scales, "
                   "int sampling_ratio=-1, bool aligned=False, float canonical_scale=224.0, "
                   "float canonical_level=4.0) -> Tensor",
                   multiscale_roi_align);
  define_composite(
      library,
      "crop_masks(Tensor masks, Tensor boxes, Tensor mask_indices, SymInt[2] output_size, "
      "bool aligned=True) -> Tensor",
      crop_masks);

  const auto schema = [](const char* start, const char* result) {
    return c10::str(start, ", ", kAlignOptions, ") -> ", result);
  };
  constexpr const char* kNoSecond =
      "roi_align: derivatives by the boxes cannot be differentiated again";
  define_kernel(library, schema("_roi_align(Tensor[] features, Tensor rois, int dtype", "Tensor"),
                align, autograd_kernel(kDerivative));
  define_kernel(library,
                schema("_roi_align_backward(Tensor grad, Tensor rois, SymInt images, "
                       "SymInt[] sizes, int[] dtypes, bool[] channels_last",
                       "Tensor[]"),
                align_backward, autograd_kernel(kBackwardDerivative));
  define_kernel(
      library,
      schema("_roi_align_box_tangent(Tensor[] features, Tensor rois, Tensor tangent, int dtype",
             "Tensor"),
      align_box_tangent, no_derivative(kNoSecond));
  define_kernel(
      library,
      schema("_roi_align_box_backward(Tensor[] features, Tensor rois, Tensor grad", "Tensor"),
      align_box_backward, no_derivative(kNoSecond));
}

}  // namespace
}  // namespace torchroi::roi_align_op
