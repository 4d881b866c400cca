// Defining ops, and calling them through the dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "core/arguments.h"

namespace torchroi {

// Defines the op, and returns its name.
std::string define_schema(torch::Library& library, const std::string& schema);

// Adds what every op with kernels shares: its way to devices other than the CPU, and its batching
// under the vmap that gradcheck and torch.autograd.functional use.
void add_shared_kernels(torch::Library& library, const std::string& name);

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
  add_shared_kernels(library, name);
}

// Calls an op. Both forms use the defaults for missing arguments, and return the outputs with lists
// flattened.
class Op {
 public:
  explicit Op(const char* name)
      : handle_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")) {}

  Tensors call(Values arguments) const;
  // Takes those of `arguments` that the op's schema names.
  Tensors call_by_name(const Arguments& arguments) const;

 private:
  c10::OperatorHandle handle_;
};

// The op is looked up once, at the first use, by when it has been defined.
#define TORCHROI_OP(name)                               \
  ([]() -> const ::torchroi::Op& {                      \
    static const ::torchroi::Op op("torchroi::" #name); \
    return op;                                          \
  }())

}  // namespace torchroi
