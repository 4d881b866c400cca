// An op's arguments as boxed values, in order or by name.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

namespace torchroi {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Values = std::vector<c10::IValue>;
using Names = c10::SmallVector<std::string_view, 16>;
using ValuesRef = c10::ArrayRef<c10::IValue>;

// The tensors among some values, with lists flattened.
Tensors tensors_in(ValuesRef values);

// The same values with those tensors replaced.
Values with_tensors(ValuesRef values, const Tensors& tensors);

// Values under the names that schemas give them. Derivatives read and pass arguments only this way,
// so an op can gain an argument without their knowing. Names must be literals, or a schema's own.
class Arguments {
 public:
  using Entries = std::initializer_list<std::pair<std::string_view, c10::IValue>>;

  Arguments(Entries entries = {});
  Arguments(const c10::FunctionSchema& schema, ValuesRef values);

  // Null if there is no such name.
  const c10::IValue* find(std::string_view name) const;
  const c10::IValue& operator[](std::string_view name) const;
  // Undefined, and empty, if the value is absent or None.
  Tensor tensor(std::string_view name) const;
  Tensors tensors(std::string_view name) const;

  void set(std::string_view name, c10::IValue value);
  Arguments with(Entries entries) const;

  ValuesRef values() const { return values_; }
  Tensors all_tensors() const { return tensors_in(values_); }
  Arguments with_all_tensors(const Tensors& tensors) const;
  // For each of `all_tensors()`, the argument that it is, or is in.
  Names tensor_names() const;

 private:
  Names names_;
  c10::SmallVector<c10::IValue, 16> values_;
};

}  // namespace torchroi
