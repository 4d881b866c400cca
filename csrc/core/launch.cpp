#include "core/launch.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>
#include <pthread.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <cstring>
#include <mutex>

namespace torchroi {
namespace {

std::atomic<const RegisteredKernel*> other_cpu_kernels{nullptr};

// torch's own choice, so that ATEN_CPU_CAPABILITY governs both.
Target cpu_target() {
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return Target::Avx512;
  return capability == "AVX2" ? Target::Avx2 : Target::Baseline;
}

const RegisteredKernel* find_kernel(const RegisteredKernel* kernel, const char* problem,
                                    std::optional<Target> target) {
  for (; kernel; kernel = kernel->next) {
    if (strcmp(kernel->problem, problem) == 0 && (!target || kernel->target == target)) break;
  }
  return kernel;
}

// A forked child has none of its parent's threads, but GNU OpenMP would wait for them forever.
// Ending them before a fork lets both processes start new ones.
void end_openmp_threads() {
  constexpr int kSoftPause = 1;
  static const auto pause =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  if (pause) pause(kSoftPause);
}
[[maybe_unused]] const int fork_handler = pthread_atfork(end_openmp_threads, nullptr, nullptr);

class TorchRuntime final : public Runtime {
 public:
  explicit TorchRuntime(at::Device device) : device_(device), make_current_(device) {}

  int thread_count() const override { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

  // at::parallel_for is a template, which would tie this library to one compiler's OpenMP. Its C
  // form loses the type of an exception, so that is carried across.
  void run_in_parallel(int copies, const std::function<void()>& body) override {
    std::exception_ptr failure;
    std::once_flag first;
    auto run_copy = [&] {
      try {
        body();
      } catch (...) {
        std::call_once(first, [&] { failure = std::current_exception(); });
      }
    };
    const auto call = [](int64_t, int64_t, void* copy) {
      (*static_cast<decltype(run_copy)*>(copy))();
    };
    const auto status = torch_parallel_for(0, copies, 1, call, &run_copy);
    TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "torch could not start its threads");
    if (failure) std::rethrow_exception(failure);
  }

  // The caching allocator reuses this memory in stream order, so it may be freed while kernels run.
  void* allocate_bytes(int64_t bytes) override {
    return workspace_.emplace_back(at::empty({bytes}, at::device(device_).dtype(at::kByte)))
        .data_ptr();
  }

  const int64_t* argsort(void* keys, DType dtype, int64_t rows, int64_t columns) override {
    const auto options = at::device(device_).dtype(dtype == DType::Int32 ? at::kInt : at::kLong);
    const int64_t sizes[] = {rows, columns};
    const at::Tensor order = at::for_blob(keys, sizes)
                                 .options(options)
                                 .target_device(device_)
                                 .make_tensor()
                                 .argsort(/*stable=*/true, 1);
    return workspace_.emplace_back(order.contiguous()).const_data_ptr<int64_t>();
  }

  int device_index() const override { return device_.is_cpu() ? -1 : device_.index(); }

  void* stream() const override {
    if (device_.is_cpu()) return nullptr;
    return c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).native_handle();
  }

 private:
  const at::Device device_;
  const c10::DeviceGuard make_current_;
  std::vector<at::Tensor> workspace_;
};

}  // namespace

// Sends CPU tensors to the kernels of another list, or with null to the usual ones. This is how the
// tests put emulated and sanitized kernels under the real ops.
extern "C" __attribute__((visibility("default"))) void torchroi_set_cpu_kernels(
    const RegisteredKernel* kernels) {
  other_cpu_kernels = kernels;
}

KernelsOf::KernelsOf(const std::type_info& problem)
    : problem_name(problem.name()),
      cpu(find_kernel(registered_kernels(), problem_name, cpu_target())),
      cuda(find_kernel(registered_kernels(), problem_name, Target::Cuda)) {}

void KernelsOf::run(std::string_view op, at::Device device, at::ScalarType arithmetic,
                    const void* problem) const {
  TORCH_CHECK(device.is_cpu() || cuda, op, ": got tensors on ", device,
              ", but torchroi was built without CUDA. Install it again without FORCE_CUDA=0, and "
              "past the installer's cache: pip install --force-reinstall --no-deps --no-cache-dir");
  const RegisteredKernel* kernel = device.is_cpu() ? cpu : cuda;
  if (const RegisteredKernel* others = other_cpu_kernels; others && device.is_cpu()) {
    kernel = find_kernel(others, problem_name, std::nullopt);
  }
  TORCH_INTERNAL_ASSERT(kernel, op, ": no kernel is registered for ", problem_name);
  TorchRuntime runtime(device);
  try {
    (arithmetic == at::kDouble ? kernel->float64 : kernel->float32)(problem, runtime);
  } catch (const std::out_of_range& error) {
    TORCH_CHECK_INDEX(false, op, ": ", error.what());
  } catch (const std::runtime_error& error) {
    TORCH_CHECK(false, op, ": ", error.what());
  }
}

}  // namespace torchroi
