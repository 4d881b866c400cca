// The autograd plumbing of every op, in the form of PyTorch's generated code: redispatch, record a
// Node, set the tangents. That form alone serves torch.func, forward mode and compiled autograd.
#include "core/autograd.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

namespace torchroi {
namespace {

namespace compiled = torch::dynamo::autograd;
using torch::autograd::isFwGradDefined;

// Without a derivative, `name` is the message to raise.
struct Rule {
  const char* name;
  const Derivative* derivative;

  const Derivative& get() const {
    TORCH_CHECK_NOT_IMPLEMENTED(derivative, name);
    return *derivative;
  }
};

// `inputs` names the op's tensors, with lists flattened. The result has a gradient for each.
Tensors run_backward(Rule rule, const Arguments& saved, const Tensors& grads, const Names& inputs,
                     const Needs& needs) {
  Tensors flat;
  const Arguments gradients =
      any_defined(grads) ? rule.get().backward(saved, grads, needs) : Arguments();
  while (flat.size() < inputs.size()) {
    const std::string_view name = inputs[flat.size()];
    Tensors own = gradients.tensors(name);
    own.resize(std::count(inputs.begin(), inputs.end(), name));
    flat.insert(flat.end(), own.begin(), own.end());
  }
  return flat;
}

class Backward final : public torch::autograd::Node {
 public:
  explicit Backward(Rule rule) : rule_(rule) {}

  void save(Names inputs, const Arguments& saved) {
    const Tensors tensors = saved.all_tensors();
    tensors_.reserve(tensors.size());
    for (const Tensor& tensor : tensors) tensors_.emplace_back(tensor, /*is_output=*/false);
    constants_ = saved.with_all_tensors(Tensors(tensors.size()));
    inputs_ = std::move(inputs);
  }

  std::string name() const override { return rule_.derivative ? rule_.name : "NotImplemented"; }

  Tensors apply(Tensors&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    return run_backward(rule_, constants_.with_all_tensors(unpack()), grads, inputs_, needs());
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto& tensor : tensors_) tensor.reset_data();
  }

  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    key.collect(std::string(rule_.name));
    key.collect(tensors_, /*is_output=*/false);
    for (const c10::IValue& value : constants_.values()) {
      if (!value.isTensor() && !value.isTensorList()) key.collect(value, /*nested=*/true);
    }
  }

  Tensors apply_with_saved(const Tensors& grads, compiled::SwapSavedVariables& swap) override {
    swap.before(tensors_);
    const Tensors tensors = unpack();
    const auto function = [rule = rule_, constants = constants_, inputs = inputs_, needs = needs()](
                              const Tensors& grads, const Values& saved) {
      return run_backward(rule, constants.with_all_tensors(tensors_in(saved)), grads, inputs,
                          needs);
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string bound =
        compiler->bind_function(swap.get_py_compiler(), name(), function,
                                std::vector<at::TypePtr>(tensors.size(), at::TensorType::get()),
                                /*is_custom_function=*/true);
    using Metadata = std::vector<std::optional<torch::autograd::InputMetadata>>;
    Tensors results = compiler->call_function(
        swap.get_py_compiler(), "apply_functional", bound, grads,
        Values(tensors.begin(), tensors.end()),
        compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
    swap.after(tensors_);
    return results;
  }

 private:
  Tensors unpack() const {
    Tensors tensors;
    for (const auto& tensor : tensors_) tensors.push_back(tensor.unpack());
    return tensors;
  }

  Needs needs() const {
    Needs needs;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (task_should_compute_output(i)) needs.names.push_back(inputs_[i]);
    }
    return needs;
  }

  Rule rule_;
  Names inputs_;
  Arguments constants_;  // what was saved, with undefined tensors in place of `tensors_`
  std::vector<torch::autograd::SavedVariable> tensors_;
};

// Nodes are held by shared_ptr in some torch versions and by intrusive_ptr in others.
template <class Pointer = decltype(torch::autograd::Edge::function)>
Pointer make_node(Rule rule) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return Pointer(std::make_shared<Backward>(rule));
  } else {
    using Derived = std::enable_if_t<sizeof(Pointer) != 0, Backward>;
    return Pointer(c10::make_intrusive<Derived>(rule));
  }
}

class AutogradKernel final : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(Rule rule) : rule_(rule) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Values* stack) {
    const ValuesRef passed = torch::jit::last(*stack, op.schema().arguments().size());
    const Tensors inputs = tensors_in(passed);
    const bool reverse = torch::autograd::compute_requires_grad(inputs);
    const bool forward = std::any_of(inputs.begin(), inputs.end(),
                                     [](const Tensor& t) { return isFwGradDefined(t); });
    const Arguments arguments = reverse || forward ? Arguments(op.schema(), passed) : Arguments();
    {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    }
    if (!reverse && !forward) return;
    const Tensors outputs = tensors_in(torch::jit::last(*stack, op.schema().returns().size()));
    Tensors floating;
    std::copy_if(outputs.begin(), outputs.end(), std::back_inserter(floating),
                 [](const Tensor& t) { return t.is_floating_point(); });
    if (floating.empty()) return;
    if (reverse) record(arguments, inputs, outputs, floating);
    if (forward) set_tangents(arguments, inputs, outputs, floating);
  }

 private:
  void record(const Arguments& arguments, const Tensors& inputs, const Tensors& outputs,
              const Tensors& floating) const {
    const auto node = make_node(rule_);
    node->set_next_edges(torch::autograd::collect_next_edges(inputs));
    Names names = arguments.tensor_names();
    Needs needs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].requires_grad()) needs.names.push_back(names[i]);
    }
    static_cast<Backward&>(*node).save(
        std::move(names),
        rule_.derivative ? rule_.derivative->save(arguments, outputs, needs) : Arguments());
    torch::autograd::set_history(floating, node);
  }

  void set_tangents(const Arguments& arguments, const Tensors& inputs, const Tensors& outputs,
                    const Tensors& floating) const {
    Tensors primals, tangents;
    for (const Tensor& input : inputs) {
      tangents.push_back(input._fw_grad(/*level=*/0));
      primals.push_back(tangents.back().defined() ? input._fw_primal(/*level=*/0) : input);
    }
    const Tensors results = rule_.get().forward(arguments.with_all_tensors(primals), outputs,
                                                arguments.with_all_tensors(tangents));
    for (size_t i = 0; i < floating.size(); ++i) {
      floating[i]._set_fw_grad(results[i], /*level=*/0, /*is_inplace_op=*/false);
    }
  }

  Rule rule_;
};

torch::CppFunction kernel_for(Rule rule) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutogradKernel>(rule));
}

}  // namespace

torch::CppFunction autograd_kernel(const Derivative& derivative) {
  return kernel_for({derivative.name, &derivative});
}

torch::CppFunction no_derivative(const char* message) {
  return kernel_for({message, nullptr});
}

bool any_defined(const Tensors& tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const Tensor& t) { return t.defined(); });
}

bool can_skip_autograd(at::TensorList inputs) {
  return std::none_of(inputs.begin(), inputs.end(), [](const Tensor& input) {
    return !input.defined() || at::isTensorSubclassLike(input) || needs_derivative({input});
  });
}

bool needs_derivative(std::initializer_list<Tensor> inputs) {
  return std::any_of(inputs.begin(), inputs.end(), [](const Tensor& input) {
    return torch::autograd::compute_requires_grad(input) || isFwGradDefined(input);
  });
}

}  // namespace torchroi
