// Defining ops and their derivatives, and calling ops through the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace torchroi {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Values = std::vector<c10::IValue>;
using ValuesRef = c10::ArrayRef<c10::IValue>;

// "Inputs" are an op's tensor arguments, with lists flattened. Absent gradients and tangents are
// undefined tensors, and at least one is present.
struct Derivative {
  using Needs = std::vector<bool>;

  const char* name;
  // What `backward` needs. Tensors must stand alone, not in lists, for autograd to track them.
  Values (*save)(ValuesRef arguments, const Tensors& outputs, const Needs& needs);
  // A gradient for each input that needs one.
  Tensors (*backward)(ValuesRef saved, const Tensors& grads, const Needs& needs);
  // A tangent for each floating output.
  Tensors (*forward)(ValuesRef arguments, const Tensors& outputs, const Tensors& tangents);
};

torch::CppFunction autograd_kernel(const Derivative& derivative);

// An autograd kernel whose derivatives raise `message`, which must outlive it.
torch::CppFunction no_derivative(const char* message);

Values save_arguments(ValuesRef arguments, const Tensors& outputs, const Derivative::Needs& needs);

// Whether autograd would differentiate an op on these inputs, in either direction.
bool needs_derivative(std::initializer_list<Tensor> inputs);

// Loops over the batch of the vmap that gradcheck and torch.autograd.functional use.
void loop_over_legacy_batch(const c10::OperatorHandle& op, Values* stack);

inline std::string define_schema(torch::Library& library, const std::string& schema) {
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  return schema.substr(0, schema.find('('));
}

// An op made of other ops, from which it gets its derivatives and its batching.
template <class Function>
void define_composite(torch::Library& library, const std::string& schema, Function function) {
  const std::string name = define_schema(library, schema);
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, function));
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::FuncTorchBatchedDecomposition, function));
}

// An op that launches kernels. One function serves every device; on meta tensors it stops once it
// has allocated the outputs, which makes it the shape function too.
template <class Function, class Autograd>
void define_kernel(torch::Library& library, const std::string& schema, Function function,
                   Autograd&& autograd) {
  const std::string name = define_schema(library, schema);
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function));
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::Autograd, std::forward<Autograd>(autograd)));
  library.impl(
      name.c_str(),
      torch::dispatch(c10::DispatchKey::Batched,
                      torch::CppFunction::makeFromBoxedFunction<loop_over_legacy_batch>()));
}

// Calls an op by name. Constructed at the point of use, as a static, once the op is defined.
class Op {
 public:
  explicit Op(const char* name)
      : handle_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")) {}

  // Returns the outputs, with lists flattened.
  Tensors operator()(Values arguments, ValuesRef more_arguments = {}) const;

 private:
  c10::OperatorHandle handle_;
};

#define TORCHROI_OP(name)                               \
  ([]() -> const ::torchroi::Op& {                      \
    static const ::torchroi::Op op("torchroi::" #name); \
    return op;                                          \
  }())

// The tensors among some values, with lists flattened.
Tensors tensors_in(ValuesRef values);

// The same values with those tensors replaced.
Values with_tensors(ValuesRef values, const Tensors& tensors);

}  // namespace torchroi
