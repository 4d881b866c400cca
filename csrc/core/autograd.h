// How an op describes its derivatives, and the autograd kernel that is made from that.
#pragma once

#include <torch/library.h>

#include "core/arguments.h"

namespace torchroi {

// The tensor arguments whose gradients are wanted. A list counts if any of its tensors does.
struct Needs {
  Names names;

  bool operator()(std::string_view name) const {
    return std::find(names.begin(), names.end(), name) != names.end();
  }
};

// Gradients and tangents go under the name of the argument that they belong to. An absent one is an
// undefined tensor, and at least one is present.
struct Derivative {
  const char* name;
  // Returns what `backward` needs, which is all that the graph keeps alive.
  Arguments (*save)(const Arguments& arguments, const Tensors& outputs, const Needs& needs);
  // Given a gradient for each floating output, returns those of the arguments that need one.
  Arguments (*backward)(const Arguments& saved, const Tensors& grads, const Needs& needs);
  // Returns a tangent for each floating output.
  Tensors (*forward)(const Arguments& arguments, const Tensors& outputs, const Arguments& tangents);
};

inline Arguments save_arguments(const Arguments& arguments, const Tensors&, const Needs&) {
  return arguments;
}

torch::CppFunction autograd_kernel(const Derivative& derivative);

// An autograd kernel whose derivatives raise `message`, which must outlive it.
torch::CppFunction no_derivative(const char* message);

bool any_defined(const Tensors& tensors);

// Whether autograd would differentiate an op on these inputs, in either direction.
bool needs_derivative(std::initializer_list<Tensor> inputs);

// Whether a call on these tensors can skip autograd: none needs a derivative, and none wraps
// another, as under vmap, that might.
bool can_skip_autograd(at::TensorList inputs);

}  // namespace torchroi
