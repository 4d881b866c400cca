#include "core/registration.h"

#include <ATen/LegacyVmapTransforms.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/stack.h>

namespace torchroi {
namespace {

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

// For a device that has no kernels: copies the tensors to the host, and the results back.
void run_on_host(const c10::OperatorHandle& op, Values* stack) {
  const Arguments arguments(op.schema(), torch::jit::last(*stack, op.schema().arguments().size()));
  const Tensors tensors = arguments.all_tensors();
  const Names names = arguments.tensor_names();
  for (size_t i = 1; i < tensors.size(); ++i) {
    TORCH_CHECK(tensors[i].device() == tensors[0].device(), op.schema().name(), ": ", names[i],
                " must be on the same device as ", names[0], " (", tensors[0].device(), "), got ",
                tensors[i].device());
  }
  at::native::cpu_fallback(op, stack);
}

// ROCm builds of torch call their GPUs CUDA devices too.
void run_on_cuda_or_rocm(const c10::OperatorHandle& op, Values* stack) {
  if (at::detail::getCUDAHooks().hasROCM()) return run_on_host(op, stack);
  // The op's one function, which launches on whichever device its tensors are.
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void call_with_square_size(const c10::OperatorHandle& overload, Values* stack) {
  const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow(overload.schema().name().c_str(), "");
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue& value = torch::jit::peek(*stack, i, arguments.size());
    if (arguments[i].N() == 2) value = std::vector<int64_t>(2, value.toInt());
  }
  op.callBoxed(stack);
}

// torch takes one int for an `int[2]`, but not for a `SymInt[2]`, so that needs an overload.
void define_square_overload(torch::Library& library, const std::string& name, std::string schema) {
  constexpr std::string_view kPair = "SymInt[2]";
  const size_t pair = schema.find(kPair);
  if (pair == std::string::npos) return;
  const std::string overload = name + ".square";
  schema.replace(pair, kPair.size(), "int").replace(0, name.size(), overload);
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  for (const auto key : {c10::DispatchKey::CompositeImplicitAutograd,
                         c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl(
        overload.c_str(),
        torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<call_with_square_size>()));
  }
}

const c10::IValue& default_of(const c10::Argument& argument) {
  TORCH_INTERNAL_ASSERT(argument.default_value(), "the call lacks ", argument.name());
  return *argument.default_value();
}

}  // namespace

std::string define_schema(torch::Library& library, const std::string& schema) {
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  const std::string name = schema.substr(0, schema.find('('));
  const bool is_public = name[0] != '_';
  if (is_public) define_square_overload(library, name, schema);
  return name;
}

void add_shared_kernels(torch::Library& library, const std::string& name) {
  using Key = c10::DispatchKey;
  using torch::CppFunction;
  const auto add = [&](Key key, CppFunction function) {
    library.impl(name.c_str(), torch::dispatch(key, std::move(function)));
  };
  add(Key::Batched, CppFunction::makeFromBoxedFunction<loop_over_legacy_batch>());
  add(Key::CUDA, CppFunction::makeFromBoxedFunction<run_on_cuda_or_rocm>());
  for (const Key key :
       {Key::MPS, Key::XPU, Key::HIP, Key::HPU, Key::MTIA, Key::XLA, Key::Lazy, Key::PrivateUse1}) {
    add(key, CppFunction::makeFromBoxedFunction<run_on_host>());
  }
}

Tensors Op::call(Values arguments) const {
  const std::vector<c10::Argument>& expected = handle_.schema().arguments();
  while (arguments.size() < expected.size()) {
    arguments.push_back(default_of(expected[arguments.size()]));
  }
  handle_.callBoxed(arguments);
  return tensors_in(arguments);
}

Tensors Op::call_by_name(const Arguments& arguments) const {
  Values ordered;
  ordered.reserve(handle_.schema().arguments().size());
  for (const c10::Argument& expected : handle_.schema().arguments()) {
    const c10::IValue* value = arguments.find(expected.name());
    ordered.push_back(value ? *value : default_of(expected));
  }
  return call(std::move(ordered));
}

}  // namespace torchroi
