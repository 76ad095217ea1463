#include "torch_internals/script_function.h"

#include <braid/error.h>

#include "torch_internals/dispatch_modes.h"
#include "torch_internals/strides.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/autocast.h>
#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/passes/peephole.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <algorithm>
#include <unordered_set>

namespace braid::detail {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;

// `fork` would make autograd's nodes on another thread, out of the order on which FSDP and recomputation rely. Its body
// runs in its place instead, and the result poses as the future until `wait` takes it.
void run_in_place(jit::Node* node) {
  jit::Graph& graph = *node->owningGraph();
  const jit::WithInsertPoint here(node);
  jit::Value* const result = node->kind() == prim::fork
                                 ? jit::insertGraph(graph, *node->g(c10::attr::Subgraph), node->inputs()).front()
                                 : node->input();
  node->output()->replaceAllUsesWith(graph.insertUncheckedCast(result, node->output()->type()));
  node->destroy();
}

void inline_calls(jit::Block* block, const std::function<void(jit::Node*)>& on_call) {
  for (jit::Node* node = block->nodes().front(); node != block->return_node(); node = node->next()) {
    for (jit::Block* inner : node->blocks()) inline_calls(inner, on_call);
    jit::Node* const before = node->prev();
    if (node->kind() == prim::fork || node->kind() == c10::aten::wait) {
      run_in_place(node);
    } else if (jit::GraphFunction* const callee = jit::tryToGraphFunction(node)) {
      if (on_call) on_call(node);
      if (node->kind() == prim::CallFunction) node->removeInput(0);
      jit::inlineCallTo(node, callee, callee->graph().get());
    } else {
      continue;
    }
    node = before;
  }
}

// In a script, `with torch.autocast` does nothing until a pass has turned it into casts.
bool enters_autocast(const ScriptIr& graph) {
  bool found = false;
  for (jit::Node* statement : graph->nodes()) {
    visit_nodes(statement, [&found](jit::Node* node) {
      const auto type = node->kind() == prim::Enter ? node->input()->type()->cast<c10::ClassType>() : nullptr;
      found |= type && type->name().value_or("Module").name() == "autocast";
    });
  }
  return found;
}

// The dotted names of the attributes to which forward assigns a value that may depend on a parameter.
std::unordered_set<std::string> assigned_from_parameters(const jit::Module& module) {
  const ScriptIr graph = inlined_forward(module);
  std::unordered_set<const jit::Value*> dependent;
  std::unordered_set<std::string> names;
  for (jit::Node* statement : graph->nodes()) {
    bool depends = false;
    visit_nodes(statement, [&](jit::Node* node) {
      for (const jit::Value* input : node->inputs()) {
        const auto attribute = attribute_of(input, module);
        depends |= dependent.contains(input) ||
                   (attribute && attribute->value.isTensor() && attribute->value.toTensor().requires_grad());
      }
    });
    if (!depends) continue;
    visit_nodes(statement, [&](jit::Node* node) {
      dependent.insert(node->outputs().begin(), node->outputs().end());
      const auto owner = node->kind() == prim::SetAttr ? attribute_of(node->input(0), module) : std::nullopt;
      if (owner) names.insert(owner->name + "." + node->s(c10::attr::name));
    });
  }
  return names;
}

}  // namespace

std::optional<ScriptAttribute> attribute_of(const jit::Value* value, const jit::Module& module) {
  if (value == value->owningGraph()->inputs().front()) return ScriptAttribute{"", module._ivalue()};
  if (value->node()->kind() != prim::GetAttr) return {};
  const auto owner = attribute_of(value->node()->input(), module);
  if (!owner || !owner->value.isObject()) return {};
  const std::string& name = value->node()->s(c10::attr::name);
  return ScriptAttribute{owner->name.empty() ? name : owner->name + "." + name,
                         owner->value.toObjectRef().getAttr(name)};
}

void visit_nodes(jit::Node* node, const std::function<void(jit::Node*)>& visit) {
  visit(node);
  for (jit::Block* block : node->blocks()) {
    for (jit::Node* inner : block->nodes()) visit_nodes(inner, visit);
    visit(block->return_node());
  }
}

ScriptIr inlined_forward(const jit::Module& module, const std::function<void(jit::Node*)>& on_call) {
  const auto forward = module.find_method("forward");
  if (!forward) {
    throw UsageError("the TorchScript module {} has no forward; export a module that has one",
                     module.type()->name().value_or("Module").name());
  }
  ScriptIr graph = forward->graph()->copy();
  inline_calls(graph->block(), on_call);
  if (enters_autocast(graph)) {
    // The last pass needs the arguments of `autocast` as constants.
    jit::PeepholeOptimize(graph, /*disable_shape_peepholes=*/true);
    jit::ConstantPropagationImmutableTypes(graph);
    jit::Autocast(graph);
  }
  return graph;
}

void stop_optimising(const jit::Module& module) {
  constexpr auto kSimple = jit::ExecutorExecutionMode::SIMPLE;
  for (const jit::Method& method : module.get_methods()) {
    jit::GraphFunction* const function = jit::tryToGraphFunction(method.function());
    if (function == nullptr) continue;
    function->_set_initial_executor_execution_mode(kSimple);
    // An earlier call may have made the executor already.
    function->get_executor() = jit::GraphExecutor(function->optimized_graph(), function->name(), kSimple);
  }
}

ScriptFunction::ScriptFunction(const jit::Module& module, const ScriptIr& graph, bool is_part)
    : function_(std::make_shared<jit::GraphFunction>("forward", graph, nullptr)) {
  const auto note_assignment = [&](jit::Node* node) {
    const auto attribute = node->kind() == prim::SetAttr ? attribute_of(node->input(0), module) : std::nullopt;
    if (!attribute || !attribute->value.isObject()) return;
    const auto owner = attribute->value.toObject();
    const size_t slot = owner->type()->getAttributeSlot(node->s(c10::attr::name));
    const auto is_this = [&](const AssignedBuffer& known) { return known.owner == owner && known.slot == slot; };
    if (!owner->type()->is_buffer(slot) || !owner->getSlot(slot).isTensor() || std::ranges::any_of(assigned_, is_this))
      return;
    const bool may_have_gradient =
        !is_part || assigned_from_parameters(module).contains(attribute->name + "." + node->s(c10::attr::name));
    assigned_.push_back({owner, slot, owner->getSlot(slot).toTensor(), may_have_gradient});
  };
  for (jit::Node* statement : graph->nodes()) visit_nodes(statement, note_assignment);
}

c10::IValue ScriptFunction::operator()(c10::Stack stack) const {
  const auto adopt = [](const AssignedBuffer& buffer) {
    const c10::IValue& now = buffer.owner->getSlot(buffer.slot);
    if (!now.isTensor() || now.toTensor().is_same(buffer.tensor)) return;
    if (!tracing()) return buffer.tensor.set_data(now.toTensor().variable_data());
    if (now.toTensor().is_alias_of(buffer.tensor)) return;
    throw UsageError("cannot trace forward: it assigns a new tensor to the buffer '{}'; use braid::script_layers",
                     buffer.owner->type()->getAttributeName(buffer.slot));
  };
  const auto put_back = c10::make_scope_exit([this] {
    for (const AssignedBuffer& buffer : assigned_) buffer.owner->setSlot(buffer.slot, buffer.tensor);
  });
  // The program may have called the module itself meanwhile.
  std::ranges::for_each(assigned_, adopt);
  // Backward may need the old elements, so the graph gets an alias, which keeps them.
  for (const AssignedBuffer& buffer : assigned_) buffer.owner->setSlot(buffer.slot, buffer.tensor.variable_data());

  const jit::GraphOptimizerEnabledGuard unoptimised(false);
  function_->run(stack);
  for (const AssignedBuffer& buffer : assigned_) {
    const c10::IValue& now = buffer.owner->getSlot(buffer.slot);
    if (!buffer.may_have_gradient || !now.isTensor() || !now.toTensor().requires_grad() || !at::GradMode::is_enabled())
      continue;
    throw UsageError(
        "forward assigns a tensor that requires grad to the buffer '{}', but a buffer carries no gradient to the next "
        "call; assign the tensor's .detach(), or keep it in a plain attribute to backpropagate through time",
        buffer.owner->type()->getAttributeName(buffer.slot));
  }
  std::ranges::for_each(assigned_, adopt);
  return std::move(stack.back());
}

// The bytes are two pickles: that of the values, inside one that also has the tensors' strides.
std::vector<at::Tensor> pack_script_values(c10::Stack values) {
  // A branch that has not been taken leaves such a value, which nothing reads.
  for (c10::IValue& value : values) {
    if (value.tagKind() == "Uninitialized") value = c10::IValue();
  }
  std::vector<at::Tensor> tensors;
  const std::vector<char> rest = jit::pickle(c10::ivalue::Tuple::create(std::move(values)), &tensors);
  c10::Stack header = {std::string(rest.begin(), rest.end())};
  for (const at::Tensor& tensor : tensors) {
    const bool is_strided = tensor.defined() && tensor.layout() == at::kStrided;
    header.push_back(is_strided ? c10::IValue(tensor.strides()) : c10::IValue());
  }
  const std::vector<char> bytes = jit::pickle(c10::ivalue::Tuple::create(std::move(header)));
  const at::Tensor& last = tensors.emplace_back(at::empty({std::ssize(bytes)}, at::kByte));
  std::ranges::copy(bytes, static_cast<char*>(last.mutable_data_ptr()));
  return tensors;
}

c10::Stack unpack_script_values(std::vector<at::Tensor> packed, const jit::Module& module) {
  const at::Tensor bytes = packed.back().cpu();
  packed.pop_back();
  const auto header = jit::unpickle(static_cast<const char*>(bytes.const_data_ptr()), bytes.numel()).toTuple();
  for (size_t i = 0; i < packed.size(); ++i) {
    const c10::IValue& strides = header->elements().at(i + 1);
    if (!strides.isNone()) packed[i] = with_strides(packed[i], strides.toIntVector());
  }
  const auto find_class = [classes = module._ivalue()->compilation_unit()](const c10::QualifiedName& name) {
    c10::TypePtr type = classes->get_type(name);
    return c10::StrongTypePtr(classes, type ? type : jit::Unpickler::defaultTypeParser(name.qualifiedName()));
  };
  const std::string& rest = header->elements().at(0).toStringRef();
  return jit::unpickle(rest.data(), rest.size(), jit::ObjLoaderFunc, find_class, packed).toTupleRef().elements().vec();
}

}  // namespace braid::detail
