// Finding the kernel for a problem and a device, and running it.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/kernel.h"

namespace torchroi {

// The kernels that one type of problem has on this machine.
struct KernelsOf {
  explicit KernelsOf(const std::type_info& problem);

  void run(std::string_view op, at::Device device, at::ScalarType arithmetic,
           const void* problem) const;

  const char* problem_name;
  const RegisteredKernel *cpu, *cuda;
};

// Runs the kernel for `problem` on `device`. `op` is the name that errors start with.
template <class Problem>
void launch(std::string_view op, at::Device device, at::ScalarType arithmetic,
            const Problem& problem) {
  static const KernelsOf kernels(typeid(Problem));
  kernels.run(op, device, arithmetic, &problem);
}

}  // namespace torchroi
