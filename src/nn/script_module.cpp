#include <braid/nn/gather.h>
#include <braid/nn/script_module.h>

#include "nn/own_casts.h"
#include "nn/script_values.h"
#include "torch_internals/script_function.h"

namespace braid {

ScriptModuleImpl::ScriptModuleImpl(const torch::jit::Module& script)
    : Module(script.type()->name().value_or("ScriptModule").name()), script_(script) {
  for (const auto& [name, tensor] : script.named_parameters(/*recurse=*/false)) {
    register_parameter(name, tensor, tensor.requires_grad());
  }
  for (const auto& [name, tensor] : script.named_buffers(/*recurse=*/false)) register_buffer(name, tensor);
  for (const auto& [name, child] : script.named_children()) {
    register_module(name, std::make_shared<ScriptModuleImpl>(child));
  }
}

c10::IValue ScriptModuleImpl::forward(std::vector<c10::IValue> inputs, const torch::jit::Kwargs& keywords) {
  if (!forward_) {
    detail::adopt_assigned_buffers(*this);
    forward_ = std::make_shared<detail::ScriptFunction>(script_, detail::inlined_forward(script_));
  }
  inputs.insert(inputs.begin(), script_._ivalue());
  script_.get_method("forward").function().getSchema().checkAndNormalizeInputs(inputs, keywords);
  return (*forward_)(std::move(inputs));
}

// A frozen module, or one that C++ has defined, may have no mode of its own.
void ScriptModuleImpl::train(bool on) {
  Module::train(on);
  if (script_.hasattr("training")) script_.setattr("training", on);
}

bool ScriptModuleImpl::is_training() const noexcept { return script_.attr("training", Module::is_training()).toBool(); }

Parameters parameters(const torch::jit::Module& module) { return parameters(ScriptModuleImpl(module)); }

Layer::Body::Body(const torch::jit::Module& script)
    : Body(std::make_shared<ScriptModuleImpl>(script),
           detail::WithOwnCasts{
               [script, run = detail::ScriptFunction(script, detail::inlined_forward(script))](const Tensors& inputs) {
                 return detail::script_outputs(run(detail::script_arguments(script, inputs)));
               }}) {}

Layer::Body::Body(const std::shared_ptr<ScriptModuleImpl>& wrapper) : Body(wrapper->script()) { module = wrapper; }

ModelRef::ModelRef(const torch::jit::Module& module) : ModelRef(ScriptModuleImpl(module)) {}

}  // namespace braid
