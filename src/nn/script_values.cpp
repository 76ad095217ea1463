#include "nn/script_values.h"

#include <braid/error.h>
#include <braid/nn/script_module.h>

#include "autograd/forward_context.h"

#include <ATen/ATen.h>

#include <span>

namespace braid::detail {
namespace {

/// Takes a layer's inputs one by one, as the arguments of a `forward`.
class ArgumentReader {
 public:
  ArgumentReader(const c10::FunctionSchema& schema, const Tensors& inputs)
      : schema_(schema), count_(inputs.size()), left_(inputs) {}

  c10::Stack read_after(c10::IValue self) {
    c10::Stack stack = {std::move(self)};
    for (const c10::Argument& argument : c10::ArrayRef(schema_.arguments()).slice(1)) {
      const auto& fallback = argument.default_value();
      stack.push_back(left_.empty() && fallback ? *fallback : read(argument.type(), argument.name()));
    }
    if (!left_.empty()) refuse(fmt::format("it takes only {}", count_ - left_.size()));
    return stack;
  }

 private:
  c10::IValue read(const c10::TypePtr& type, const std::string& name) {
    if (const auto tuple = type->cast<c10::TupleType>()) {
      c10::Stack items;
      for (const c10::TypePtr& item : tuple->elements()) items.push_back(read(item, name));
      return c10::ivalue::Tuple::createNamed(std::move(items), tuple);
    }
    if (const auto list = type->cast<c10::ListType>()) {
      c10::List<c10::IValue> items(list->getElementType());
      while (!left_.empty()) items.push_back(read(list->getElementType(), name));
      return items;
    }
    if (const auto optional = type->cast<c10::OptionalType>()) {
      if (!left_.empty() && left_.front().defined()) return read(optional->getElementType(), name);
      left_ = left_.subspan(left_.empty() ? 0 : 1);
      return {};
    }
    if (left_.empty() || !left_.front().defined()) refuse(fmt::format("there is none for '{}'", name));
    const at::Tensor tensor = left_.front();
    left_ = left_.subspan(1);
    if (type->kind() == c10::TypeKind::TensorType) {
      const auto dtype = forward_modes().compute_dtype;
      return dtype && tensor.is_floating_point() ? tensor.to(*dtype) : tensor;
    }
    if (type->kind() == c10::TypeKind::IntType && tensor.numel() == 1) return tensor.item<int64_t>();
    if (type->kind() == c10::TypeKind::FloatType && tensor.numel() == 1) return tensor.item<double>();
    if (type->kind() == c10::TypeKind::BoolType && tensor.numel() == 1) return tensor.item<bool>();
    refuse(fmt::format("one with {} elements cannot be the {} '{}'", tensor.numel(), type->annotation_str(), name));
  }

  [[noreturn]] void refuse(const std::string& reason) const {
    throw UsageError(
        "the TorchScript {} was given {} tensors, but {}; pass the layer a tensor for each argument, or export a "
        "forward that takes tensors",
        c10::toString(schema_), count_, reason);
  }

  const c10::FunctionSchema& schema_;
  size_t count_;
  std::span<const at::Tensor> left_;
};

void append_outputs(const c10::IValue& value, Tensors& outputs) {
  if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) append_outputs(item, outputs);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) append_outputs(item, outputs);
  } else if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) append_outputs(item.value(), outputs);
  } else if (value.isTensor() || value.isNone()) {
    outputs.push_back(value.isNone() ? at::Tensor() : value.toTensor());
  } else if (value.isScalar()) {
    outputs.push_back(at::scalar_tensor(value.toScalar(), value.toScalar().type()));
  } else {
    throw UsageError("a TorchScript forward returned a {}, but a layer returns tensors; export a forward without it",
                     value.type()->annotation_str());
  }
}

}  // namespace

void refuse_frozen_script(const torch::jit::Module& module) {
  if (module.parameters().size() > 0 || module.hasattr("training")) return;
  throw UsageError(
      "the TorchScript module {} has no parameters; export it without torch.jit.freeze and optimize_for_inference, "
      "which turn them into constants",
      module.type()->name().value_or("Module").name());
}

void adopt_assigned_buffers(const torch::nn::Module& module) {
  const auto* const wrapper = dynamic_cast<const ScriptModuleImpl*>(&module);
  if (wrapper == nullptr) return;
  torch::jit::Module script = wrapper->script();
  for (const auto& buffer : module.named_buffers(/*recurse=*/false)) {
    const c10::IValue now = script.attr(buffer.key());
    if (!now.isTensor() || now.toTensor().is_same(buffer.value())) continue;
    buffer.value().set_data(now.toTensor().variable_data());
    script.setattr(buffer.key(), buffer.value());
  }
  for (const auto& child : module.children()) adopt_assigned_buffers(*child);
}

c10::Stack script_arguments(const torch::jit::Module& module, const Tensors& inputs) {
  return ArgumentReader(module.get_method("forward").function().getSchema(), inputs).read_after(module._ivalue());
}

Tensors script_outputs(const c10::IValue& result) {
  Tensors outputs;
  append_outputs(result, outputs);
  return outputs;
}

c10::IValue map_script_tensors(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& function) {
  if (value.isTensor()) return function(value.toTensor());
  if (value.isTuple()) {
    c10::Stack items;
    for (const c10::IValue& item : value.toTupleRef().elements()) items.push_back(map_script_tensors(item, function));
    return c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
  }
  if (value.isList()) {
    c10::List<c10::IValue> items(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) items.push_back(map_script_tensors(item, function));
    return items;
  }
  if (!value.isGenericDict()) return value;
  const auto items = value.toGenericDict().copy();
  for (const auto& item : items) item.setValue(map_script_tensors(item.value(), function));
  return items;
}

}  // namespace braid::detail
