// roi_pool and its derivatives.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "core/registration.h"
#include "ops/roi/call.h"

namespace torchroi {
namespace {

using Needs = Derivative::Needs;
constexpr char kOp[] = "roi_pool";

void run_pool(RoiCall& call, void (*Kernels::*kernel)(const RoiPoolProblem&, Runtime&),
              const Tensor& map, const Tensor& pooled, const Tensor& argmax) {
  call.check().require(map.size(2) * map.size(3) <= INT32_MAX, "input",
                       "under 2^31 pixels a channel", map.sizes());
  RoiPoolProblem problem{};
  call.describe(problem, pooled);
  problem.argmax =
      argmax.defined() ? const_cast<int32_t*>(argmax.const_data_ptr<int32_t>()) : nullptr;
  call.run(kernel, problem);
}

template <bool WithArgmax>
std::tuple<Tensor, Tensor> pool(const Tensor& input, const Tensor& rois,
                                at::IntArrayRef output_size, double spatial_scale) {
  RoiCall call(kOp, "input", input, rois, output_size, spatial_scale);
  call.check().floating("input", input.scalar_type());
  const Tensor output = call.new_pooled(input.scalar_type());
  const Tensor argmax = WithArgmax ? call.new_pooled(at::kInt) : Tensor();
  if (!output.is_meta() && output.numel() > 0)
    run_pool(call, &Kernels::roi_pool, input, output, argmax);
  return {output, argmax};
}

Tensor roi_pool(const Tensor& input, const Tensor& boxes, at::IntArrayRef output_size,
                double spatial_scale) {
  return std::get<0>(pool<false>(input, boxes, output_size, spatial_scale));
}

// The argmax is as large as the output, so it is made only for a derivative.
Tensor roi_pool_autograd(const Tensor& input, const Tensor& boxes, at::IntArrayRef output_size,
                         double spatial_scale) {
  Values arguments{input, boxes, output_size, spatial_scale};
  if (needs_derivative({input, boxes}))
    return TORCHROI_OP(_roi_pool_with_argmax)(std::move(arguments))[0];
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return TORCHROI_OP(roi_pool)(std::move(arguments))[0];
}

Tensor pool_backward(const Tensor& grad, const Tensor& rois, const Tensor& argmax,
                     c10::SymInt images, c10::SymInt height, c10::SymInt width, bool channels_last,
                     double spatial_scale) {
  Tensor result =
      new_map_gradient(kOp, grad, images, height, width, grad.scalar_type(), channels_last);
  const int64_t output_size[] = {grad.sym_size(2).guard_int(__FILE__, __LINE__),
                                 grad.sym_size(3).guard_int(__FILE__, __LINE__)};
  RoiCall call(kOp, "input", result, rois, output_size, spatial_scale);
  const Tensor upstream = call.upstream(grad);
  call.check().shape("argmax", argmax, grad.sym_sizes());
  call.check().require(argmax.scalar_type() == at::kInt, "argmax", "int32", argmax.scalar_type());
  if (grad.is_meta() || result.numel() == 0) return result;
  run_pool(call, &Kernels::roi_pool_backward, result, upstream, argmax.contiguous());
  return result;
}

// Reads a map where the maxima were. This is the forward's tangent and the backward's gradient.
Tensor gather(const Tensor& map, const Tensor& rois, const Tensor& argmax) {
  const Tensor channels = at::arange(map.sym_size(1), argmax.options().dtype(at::kLong));
  const Tensor planes =
      rois.detach().narrow(1, 0, 1).to(at::kLong).mul(map.sym_size(1)).add(channels);
  const Tensor indices = planes.mul(map.sym_size(2) * map.sym_size(3))
                             .unsqueeze(2)
                             .unsqueeze(3)
                             .add(argmax.clamp_min(0));
  const Tensor values = select_rows(map.reshape_symint({map.sym_numel()}),
                                    indices.reshape_symint({indices.sym_numel()}));
  return at::where(argmax.ge(0), values.reshape_symint(argmax.sym_sizes()), 0);
}

// The output is constant in the boxes almost everywhere.
Tensor box_gradient(const Tensor& rois, bool needed) {
  return needed ? at::zeros_like(rois) : Tensor();
}

const Derivative kPoolDerivative{
    "RoiPoolBackward",
    [](ValuesRef arguments, const Tensors& outputs, const Needs&) {
      const Tensor& input = arguments[0].toTensor();
      return Values{arguments[1],      outputs[1],        input.sym_size(0),
                    input.sym_size(2), input.sym_size(3), is_channels_last(input),
                    arguments[3]};
    },
    [](ValuesRef saved, const Tensors& grads, const Needs& needs) {
      return Tensors{needs[0] ? TORCHROI_OP(_roi_pool_backward)({grads[0]}, saved)[0] : Tensor(),
                     box_gradient(saved[0].toTensor(), needs[1])};
    },
    [](ValuesRef arguments, const Tensors& outputs, const Tensors& tangents) {
      if (!tangents[0].defined()) return Tensors{at::zeros_like(outputs[0])};
      return Tensors{gather(tangents[0], arguments[1].toTensor(), outputs[1])};
    }};

const Derivative kPoolBackwardDerivative{
    "RoiPoolBackwardBackward",
    [](ValuesRef arguments, const Tensors&, const Needs&) { return arguments.slice(1, 2).vec(); },
    [](ValuesRef saved, const Tensors& grads, const Needs& needs) {
      const Tensor& rois = saved[0].toTensor();
      return Tensors{needs[0] ? gather(grads[0], rois, saved[1].toTensor()) : Tensor(),
                     box_gradient(rois, needs[1]), Tensor()};
    },
    [](ValuesRef arguments, const Tensors& outputs, const Tensors& tangents) {
      if (!tangents[0].defined()) return Tensors{at::zeros_like(outputs[0])};
      return TORCHROI_OP(_roi_pool_backward)({tangents[0]}, arguments.slice(1));
    }};

TORCH_LIBRARY_FRAGMENT(torchroi, library) {
  define_kernel(
      library,
      "roi_pool(Tensor input, Tensor boxes, int[2] output_size, float spatial_scale=1.0) -> Tensor",
      roi_pool, &roi_pool_autograd);
  define_kernel(library,
                "_roi_pool_with_argmax(Tensor input, Tensor rois, int[2] output_size, float "
                "spatial_scale) -> (Tensor, Tensor)",
                pool<true>, autograd_kernel(kPoolDerivative));
  define_kernel(
      library,
      "_roi_pool_backward(Tensor grad, Tensor rois, Tensor argmax, SymInt images, SymInt height, "
      "SymInt width, bool channels_last, float spatial_scale) -> Tensor",
      pool_backward, autograd_kernel(kPoolBackwardDerivative));
}

}  // namespace
}  // namespace torchroi
