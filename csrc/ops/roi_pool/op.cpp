// roi_pool.
#include <ATen/core/LegacyTypeDispatch.h>

#include "core/registration.h"
#include "ops/roi/call.h"
#include "ops/roi_pool/derivatives.h"
#include "ops/roi_pool/problem.h"

namespace torchroi::roi_pool_op {
namespace {

constexpr char kOp[] = "roi_pool";

template <class Problem>
void run_pool(RoiCall& call, const Tensor& map, const Tensor& pooled, const Tensor& argmax) {
  call.check().require(map.size(2) * map.size(3) <= INT32_MAX, "input",
                       "under 2^31 pixels a channel", map.sizes());
  Problem problem{};
  call.describe(problem, pooled);
  problem.argmax =
      argmax.defined() ? const_cast<int32_t*>(argmax.const_data_ptr<int32_t>()) : nullptr;
  call.run(problem);
}

template <bool WithArgmax>
std::tuple<Tensor, Tensor> pool(const Tensor& input, const Tensor& rois,
                                c10::SymIntArrayRef output_size, double spatial_scale) {
  RoiCall call(kOp, "input", input, rois, output_size, spatial_scale);
  call.check().floating("input", input.scalar_type());
  const Tensor output = call.new_pooled(input.scalar_type());
  const Tensor argmax = WithArgmax ? call.new_pooled(at::kInt) : Tensor();
  if (!output.is_meta() && output.numel() > 0)
    run_pool<RoiPoolProblem>(call, input, output, argmax);
  return {output, argmax};
}

Tensor roi_pool(const Tensor& input, const Tensor& boxes, c10::SymIntArrayRef output_size,
                double spatial_scale) {
  return std::get<0>(pool<false>(input, boxes, output_size, spatial_scale));
}

// The argmax is as large as the output, so it is made only for a derivative.
Tensor roi_pool_autograd(const Tensor& input, const Tensor& boxes, c10::SymIntArrayRef output_size,
                         double spatial_scale) {
  if (needs_derivative({input, boxes})) {
    return TORCHROI_OP(_roi_pool_with_argmax).call({input, boxes, output_size, spatial_scale})[0];
  }
  static const auto kernel = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("torchroi::roi_pool", "")
                                 .typed<decltype(roi_pool)>();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return kernel.call(input, boxes, output_size, spatial_scale);
}

Tensor pool_backward(const Tensor& grad, const Tensor& rois, const Tensor& argmax,
                     c10::SymInt images, c10::SymInt height, c10::SymInt width, bool channels_last,
                     double spatial_scale) {
  Tensor result =
      new_map_gradient(kOp, grad, images, height, width, grad.scalar_type(), channels_last);
  const c10::SymInt output_size[] = {grad.sym_size(2), grad.sym_size(3)};
  RoiCall call(kOp, "input", result, rois, output_size, spatial_scale);
  const Tensor upstream = call.upstream(grad);
  call.check().shape("argmax", argmax, grad.sym_sizes());
  call.check().require(argmax.scalar_type() == at::kInt, "argmax", "int32", argmax.scalar_type());
  if (grad.is_meta() || result.numel() == 0) return result;
  run_pool<RoiPoolBackwardProblem>(call, result, upstream, argmax.contiguous());
  return result;
}

TORCH_LIBRARY_FRAGMENT(torchroi, library) {
  define_kernel(library,
                "roi_pool(Tensor input, Tensor boxes, SymInt[2] output_size, float "
                "spatial_scale=1.0) -> Tensor",
                roi_pool, &roi_pool_autograd);
  define_kernel(library,
                "_roi_pool_with_argmax(Tensor input, Tensor rois, SymInt[2] output_size, "
                "float spatial_scale) -> (Tensor, Tensor)",
                pool<true>, autograd_kernel(kDerivative));
  define_kernel(
      library,
      "_roi_pool_backward(Tensor grad, Tensor rois, Tensor argmax, SymInt images, SymInt height, "
      "SymInt width, bool channels_last, float spatial_scale) -> Tensor",
      pool_backward, autograd_kernel(kBackwardDerivative));
}

}  // namespace
}  // namespace torchroi::roi_pool_op
