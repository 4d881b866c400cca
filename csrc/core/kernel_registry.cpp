// The lists of kernels and routes. Like the kernels, this file includes no torch header.
#include <map>
#include <string>

#include "core/kernel.h"

namespace torchroi {
namespace {

const RegisteredKernel* first_kernel = nullptr;

// A function, because routes are constructed while the library loads, in no fixed order.
std::map<std::string, Route::Forced>& routes() {
  static std::map<std::string, Route::Forced> by_name;
  return by_name;
}

}  // namespace

RegisteredKernel::RegisteredKernel(const std::type_info& problem, Target target, Function float32,
                                   Function float64)
    : problem(problem.name()),
      target(target),
      float32(float32),
      float64(float64),
      next(first_kernel) {
  first_kernel = this;
}

const RegisteredKernel* registered_kernels() {
  return first_kernel;
}

Route::Route(const char* name) : forced_(&routes()[name]) {}

// Tests and benchmarks call these through ctypes, while no op is running.
#pragma GCC visibility push(default)
extern "C" {

const RegisteredKernel* torchroi_kernels() {
  return first_kernel;
}

// Null past the last route.
const char* torchroi_route_name(size_t index) {
  return index < routes().size() ? std::next(routes().begin(), index)->first.c_str() : nullptr;
}

// Returns false if there is no such route.
bool torchroi_force_route(const char* name, Route::Forced forced) {
  const auto route = routes().find(name);
  if (route == routes().end()) return false;
  route->second = forced;
  return true;
}
}
#pragma GCC visibility pop

}  // namespace torchroi
