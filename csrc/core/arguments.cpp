#include "core/arguments.h"

namespace torchroi {

// IValue::isTensorList compares types, which is slow for every list of numbers that it turns down.
static bool lists_tensors(const c10::IValue& value) {
  return value.isList() && !value.toListRef().empty() && value.toListRef()[0].isTensor();
}

Tensors tensors_in(ValuesRef values) {
  Tensors tensors;
  tensors.reserve(values.size());
  for (const c10::IValue& value : values) {
    if (value.isTensor()) tensors.push_back(value.toTensor());
    if (!lists_tensors(value)) continue;
    for (const c10::IValue& item : value.toListRef()) tensors.push_back(item.toTensor());
  }
  return tensors;
}

static void replace_tensors(c10::IValue* value, c10::IValue* end, const Tensors& tensors) {
  for (auto next = tensors.begin(); value != end; ++value) {
    if (value->isTensor()) *value = *next++;
    if (!lists_tensors(*value)) continue;
    const auto first = std::exchange(next, next + value->toListRef().size());
    *value = Tensors(first, next);
  }
}

Values with_tensors(ValuesRef values, const Tensors& tensors) {
  Values replaced = values.vec();
  replace_tensors(replaced.data(), replaced.data() + replaced.size(), tensors);
  return replaced;
}

Arguments::Arguments(Entries entries) {
  for (const auto& [name, value] : entries) set(name, value);
}

Arguments::Arguments(const c10::FunctionSchema& schema, ValuesRef values)
    : values_(values.begin(), values.end()) {
  for (const c10::Argument& argument : schema.arguments()) names_.push_back(argument.name());
}

const c10::IValue* Arguments::find(std::string_view name) const {
  const auto place = std::find(names_.begin(), names_.end(), name);
  return place == names_.end() ? nullptr : &values_[place - names_.begin()];
}

const c10::IValue& Arguments::operator[](std::string_view name) const {
  const c10::IValue* value = find(name);
  TORCH_INTERNAL_ASSERT(value, "there is no argument called ", name);
  return *value;
}

Tensor Arguments::tensor(std::string_view name) const {
  const c10::IValue* value = find(name);
  return value && !value->isNone() ? value->toTensor() : Tensor();
}

Tensors Arguments::tensors(std::string_view name) const {
  const c10::IValue* value = find(name);
  return value ? tensors_in(*value) : Tensors();
}

void Arguments::set(std::string_view name, c10::IValue value) {
  const size_t index = std::find(names_.begin(), names_.end(), name) - names_.begin();
  if (index == names_.size()) {
    names_.push_back(name);
    values_.emplace_back();
  }
  values_[index] = std::move(value);
}

Arguments Arguments::with(Entries entries) const {
  Arguments result = *this;
  for (const auto& [name, value] : entries) result.set(name, value);
  return result;
}

Arguments Arguments::with_all_tensors(const Tensors& tensors) const {
  Arguments result = *this;
  replace_tensors(result.values_.begin(), result.values_.end(), tensors);
  return result;
}

Names Arguments::tensor_names() const {
  Names names;
  for (size_t i = 0; i < values_.size(); ++i) {
    if (values_[i].isTensor()) names.push_back(names_[i]);
    if (lists_tensors(values_[i])) names.append(values_[i].toListRef().size(), names_[i]);
  }
  return names;
}

}  // namespace torchroi
