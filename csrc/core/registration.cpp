#include "core/registration.h"

#include <ATen/LegacyVmapTransforms.h>
#include <ATen/ops/stack.h>

namespace torchroi {

Tensors tensors_in(ValuesRef values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) tensors.push_back(value.toTensor());
    if (!value.isTensorList()) continue;
    for (const c10::IValue& item : value.toListRef()) tensors.push_back(item.toTensor());
  }
  return tensors;
}

Values with_tensors(ValuesRef values, const Tensors& tensors) {
  Values replaced = values.vec();
  auto next = tensors.begin();
  for (c10::IValue& value : replaced) {
    if (value.isTensor()) value = *next++;
    if (!value.isTensorList()) continue;
    const auto first = std::exchange(next, next + value.toListRef().size());
    value = Tensors(first, next);
  }
  return replaced;
}

Tensors Op::operator()(Values arguments, ValuesRef more_arguments) const {
  arguments.insert(arguments.end(), more_arguments.begin(), more_arguments.end());
  handle_.callBoxed(arguments);
  return tensors_in(arguments);
}

// torch's own fallback refuses lists of tensors.
void loop_over_legacy_batch(const c10::OperatorHandle& op, Values* stack) {
  const Values arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const auto views = at::MultiBatchVmapTransform::logicalToPhysical(tensors_in(arguments));
  const int64_t batch_rank = views[0].numBatchDims();
  const at::IntArrayRef batch_sizes = views[0].tensor().sizes().slice(0, batch_rank);
  const int64_t batch_size = c10::multiply_integers(batch_sizes);
  TORCH_CHECK(batch_size > 0, op.schema().name(), ": the batch must not be empty");
  Values results;
  std::vector<Tensors> slices;
  for (int64_t i = 0; i < batch_size; ++i) {
    Tensors inputs;
    for (const auto& view : views) inputs.push_back(view.tensor().flatten(0, batch_rank - 1)[i]);
    results = with_tensors(arguments, inputs);
    op.callBoxed(results);
    const Tensors outputs = tensors_in(results);
    slices.resize(outputs.size());
    for (size_t j = 0; j < outputs.size(); ++j) slices[j].push_back(outputs[j]);
  }
  Tensors outputs;
  for (const Tensors& parts : slices) outputs.push_back(at::stack(parts).unflatten(0, batch_sizes));
  views[0].getPhysicalToLogicalMap().applyInplace(outputs);
  for (c10::IValue& result : with_tensors(results, outputs)) stack->push_back(std::move(result));
}

}  // namespace torchroi
