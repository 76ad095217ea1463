#include "torch_internals/script_graph.h"

#include "torch_internals/dispatch_modes.h"

#include <fmt/format.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/constant_propagation.h>

#include <algorithm>
#include <numeric>
#include <unordered_set>

namespace braid::detail {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;

// Until the statements are listed, an empty `print` with a name stands where a submodule's call began. No pass removes
// or moves a `print`.
void mark_call(jit::Node* call, const jit::Module& module) {
  const auto callee = call->kind() == prim::CallMethod ? attribute_of(call->input(0), module) : std::nullopt;
  if (callee) call->owningGraph()->create(prim::Print, 0)->s_(c10::attr::name, callee->name)->insertBefore(call);
}

bool is_call_mark(const jit::Node* node) { return node->kind() == prim::Print && node->hasAttribute(c10::attr::name); }

bool is_inside(const std::string& name, const std::string& submodule) {
  return name.starts_with(submodule) && (name.size() == submodule.size() || name[submodule.size()] == '.');
}

// Unlike the schema alone, this knows that batch norm changes its running statistics.
bool changes_input(const jit::Node* node, size_t index) {
  const c10::FunctionSchema* const schema = node->maybeSchema();
  if (schema == nullptr || index >= schema->arguments().size()) return false;
  if (!schema->is_mutable() && !schema->arguments()[index].name().starts_with("running_")) return false;
  SchemaInfo info(*schema);
  for (size_t i = 0; i < std::min(node->inputs().size(), schema->arguments().size()); ++i) {
    const auto constant = jit::toIValue(node->input(i));
    if (constant && constant->isBool()) info.addArgumentValue(schema->arguments()[i].name(), *constant);
  }
  return info.is_mutable({c10::SchemaArgType::input, index});
}

bool is_a_module(const jit::Value* value) { return value->type()->is_module(); }

bool is_a_tensor(const jit::Value* value) { return value->type()->isSubtypeOf(*c10::OptionalType::ofTensor()); }

bool holds_tensors(const c10::TypePtr& type) {
  if (type->kind() == c10::TypeKind::TensorType || type->kind() == c10::TypeKind::AnyType) return true;
  return !type->is_module() && std::ranges::any_of(type->containedTypes(), holds_tensors);
}

// The values whose tensors an output of the node may be, view or hold.
std::vector<jit::Value*> sources_of(jit::Node* node, size_t output) {
  if (node->kind() == prim::If) return {node->blocks()[0]->outputs()[output], node->blocks()[1]->outputs()[output]};
  if (node->kind() == prim::Loop) return {node->input(output + 2), node->blocks()[0]->outputs()[output + 1]};
  if (node->kind() == prim::TupleUnpack || node->kind() == prim::TupleIndex) {
    const auto items = node->input(0)->node()->inputs();
    const auto index = node->kind() == prim::TupleUnpack ? std::optional(static_cast<int64_t>(output))
                                                         : jit::constant_as<int64_t>(node->input(1));
    if (node->input(0)->node()->kind() == prim::TupleConstruct && index)
      return {items.at(*index < 0 ? *index + std::ssize(items) : *index)};
  }
  // The operators on lists and dictionaries take items of any type, and their schemas do not say where those go.
  const c10::FunctionSchema* const schema = node->kind().is_prim() ? nullptr : node->maybeSchema();
  if (schema == nullptr || output >= schema->returns().size() || schema->returns()[output].type()->hasFreeVariables())
    return node->inputs().vec();
  std::vector<jit::Value*> sources;
  if (schema->returns()[output].alias_info() == nullptr) return sources;
  for (size_t i = 0; i < std::min(node->inputs().size(), schema->arguments().size()); ++i) {
    if (schema->arguments()[i].alias_info() != nullptr) sources.push_back(node->input(i));
  }
  return sources;
}

// Whether the node changes which items a list, a dictionary or an object has, as `append` does, and not their elements.
bool changes_items(const jit::Node* node) {
  if (node->kind() == prim::SetAttr) return true;
  return !node->inputs().empty() && !is_a_tensor(node->input(0)) && changes_input(node, 0) &&
         !std::string_view(node->kind().toUnqualString()).starts_with("_foreach");
}

}  // namespace

ScriptGraph::ScriptGraph(const jit::Module& module)
    : module_(module), graph_(inlined_forward(module, [&module](jit::Node* call) { mark_call(call, module); })) {
  // Removes the branches that constants rule out, such as the in-place forms of `relu` and `dropout`.
  jit::ConstantPropagationImmutableTypes(graph_);
  list_statements();
  for (size_t i = 0; i < size(); ++i) {
    note_aliases(statements_[i], i);
    visit_nodes(statements_[i], [&](jit::Node* node) {
      note_uses(node, i);
      note_derivative(node, i);
    });
  }
  note_uses(graph_->return_node(), size());
  note_lives();
}

void ScriptGraph::list_statements() {
  std::vector<jit::Node*> marks;
  for (jit::Node* statement : graph_->nodes()) {
    visit_nodes(statement, [&](jit::Node* node) {
      if (!is_call_mark(node)) return;
      first_calls_.try_emplace(node->s(c10::attr::name), size());
      marks.push_back(node);
    });
    if (!is_call_mark(statement)) statements_.push_back(statement);
  }
  for (jit::Node* mark : marks) mark->destroy();

  nearest_cut_.resize(size() + 1);
  std::iota(nearest_cut_.begin(), nearest_cut_.end(), 0);
  std::unordered_map<const jit::Value*, size_t> openings;  // By the object of a `with`.
  for (size_t i = 0; i < size(); ++i) {
    jit::Node* const node = statements_[i];
    if (node->kind() == prim::CreateObject) openings.try_emplace(node->output(), i);
    if (node->kind() == prim::Enter) openings.try_emplace(node->input(), i);
    if (node->kind() != prim::Exit) continue;
    const size_t opening = openings.at(node->input());
    for (size_t cut = opening; cut <= i; ++cut) nearest_cut_[cut] = nearest_cut_[opening];
  }
}

// The value, and each that it comes from by views and through containers.
ScriptGraph::Values ScriptGraph::roots_of(jit::Value* value) const {
  Values roots = {value};
  std::unordered_set<const jit::Value*> seen = {value};
  for (size_t i = 0; i < roots.size(); ++i) {
    const auto [begin, end] = sources_.equal_range(roots[i]);
    for (auto source = begin; source != end; ++source) {
      if (seen.insert(source->second).second) roots.push_back(source->second);
    }
  }
  return roots;
}

size_t ScriptGraph::first_cut_after(const jit::Value* value) const {
  const auto maker = makers_.find(value->node());
  return maker == makers_.end() ? 0 : maker->second + 1;
}

void ScriptGraph::note_aliases(jit::Node* node, size_t statement) {
  const auto link = [this](const jit::Value* value, c10::ArrayRef<jit::Value*> sources) {
    for (jit::Value* source : sources) {
      if (holds_tensors(value->type()) && holds_tensors(source->type())) sources_.emplace(value, source);
    }
  };
  makers_[node] = statement;
  for (size_t i = 0; i < node->outputs().size(); ++i) {
    link(node->output(i), sources_of(node, i));
    if (node->kind() == prim::Loop) link(node->blocks()[0]->inputs()[i + 1], sources_of(node, i));
  }
  for (jit::Block* block : node->blocks()) {
    makers_[block->param_node()] = statement;
    for (jit::Node* inner : block->nodes()) note_aliases(inner, statement);
  }
  for (const jit::Value* container : changes_items(node) ? roots_of(node->input(0)) : Values()) {
    if (!is_a_tensor(container)) link(container, node->inputs().slice(1));
  }
}

// A transformed layer gets other tensors than the layer before it returned, so autograd finds no path over a cut.
void ScriptGraph::note_derivative(jit::Node* node, size_t statement) {
  const std::string_view kind = node->kind().toQualString();
  if (kind == "aten::backward") derivatives_.emplace_back(0, statement);
  if (kind != "aten::grad" && kind != "prim::grad") return;
  size_t first_cut = statement + 1;
  for (const jit::Value* root : roots_of(node->input(kind == "aten::grad" ? 1 : 0))) {
    const auto attribute = attribute_of(root, module_);
    const auto used = attribute ? attributes_.find(attribute->name) : attributes_.end();
    first_cut = std::min(first_cut, used == attributes_.end() ? first_cut_after(root) : *used->second.uses.begin() + 1);
  }
  derivatives_.emplace_back(first_cut, statement);
}

void ScriptGraph::note_uses(jit::Node* node, size_t statement) {
  const auto use = [&](const std::string& name, const c10::IValue& value) -> Attribute& {
    Attribute& attribute = attributes_.try_emplace(name, Attribute{value}).first->second;
    attribute.uses.insert(statement);
    return attribute;
  };
  const bool accesses = node->kind() == prim::GetAttr || node->kind() == prim::SetAttr;
  const bool looks_up = std::string_view(node->kind().toUnqualString()).starts_with("embedding");
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    last_uses_[node->input(i)] = statement;
    if (const auto attribute = attribute_of(node->input(i), module_); attribute && accesses && i == 0) {
      if (node->kind() == prim::GetAttr || !attribute->value.isObject()) continue;
      const std::string& name = node->s(c10::attr::name);
      use(attribute->name.empty() ? name : attribute->name + "." + name, attribute->value.toObjectRef().getAttr(name))
          .written = true;
    } else if (attribute) {
      Attribute& used = use(attribute->name, attribute->value);
      if (looks_up) used.lookups.insert(statement);
    }
    for (jit::Value* root : changes_input(node, i) ? roots_of(node->input(i)) : Values()) {
      const auto attribute = attribute_of(root, module_);
      // A container that crosses a cut under two names is still one container.
      if (changes_items(node) && (!attribute || is_a_tensor(root))) continue;
      last_writes_[root] = {statement, node->kind().toQualString()};
      if (attribute) use(attribute->name, attribute->value).written = true;
    }
  }
}

// Each part makes such a value itself.
bool ScriptGraph::is_at_hand(const jit::Value* value) const {
  const c10::Symbol kind = value->node()->kind();
  return kind == prim::Constant || kind == prim::Uninitialized || attribute_of(value, module_).has_value();
}

void ScriptGraph::note_lives() {
  const auto note = [this](c10::ArrayRef<jit::Value*> values, size_t first_cut) {
    for (jit::Value* value : values) {
      const auto last = last_uses_.find(value);
      if (last != last_uses_.end() && !is_at_hand(value)) lives_.push_back({value, first_cut, last->second});
    }
  };
  note(graph_->inputs(), 0);
  for (size_t i = 0; i < size(); ++i) note(statements_[i]->outputs(), i + 1);
}

ScriptGraph::Values ScriptGraph::crossing(size_t cut) const {
  Values values;
  for (const Life& life : lives_) {
    if (life.first_cut <= cut && cut <= life.last_cut) values.push_back(life.value);
  }
  return values;
}

std::optional<size_t> ScriptGraph::begin_of(const std::string& submodule) const {
  std::set<size_t> found;
  for (const auto& [name, statement] : first_calls_) {
    if (is_inside(name, submodule)) found.insert(statement);
  }
  const bool is_called = !found.empty();
  for (const auto& [name, attribute] : attributes_) {
    if (!is_called && is_inside(name, submodule)) found.insert(*attribute.uses.begin());
  }
  return found.empty() ? std::nullopt : std::optional(nearest_cut_[*found.begin()]);
}

std::optional<std::string> ScriptGraph::obstacle_to(size_t cut) const {
  for (const auto& [name, attribute] : attributes_) {
    if (attribute.written && *attribute.uses.begin() < cut && cut <= *attribute.uses.rbegin())
      return fmt::format("forward changes '{}', and uses it on both sides of the cut", name);
  }
  for (const auto& [first_cut, last_cut] : derivatives_) {
    if (first_cut <= cut && cut <= last_cut)
      return "after the cut, forward takes a gradient with respect to a tensor from before the cut";
  }
  Values values = crossing(cut);
  std::unordered_set<const jit::Value*> seen;
  std::unordered_set<const jit::Value*> sent;
  while (!values.empty()) {
    jit::Value* const value = values.back();
    values.pop_back();
    if (!seen.insert(value).second) continue;
    if (value->node()->kind() == prim::TupleConstruct) {
      std::ranges::copy(value->node()->inputs(), std::back_inserter(values));
      continue;
    }
    if (is_a_module(value)) return "forward chooses a submodule before the cut, and calls it after the cut";
    for (const jit::Value* root : roots_of(value)) {
      if (first_cut_after(root) > cut) continue;
      // A list may hold both views itself.
      const bool has_twin = !sent.insert(root).second || !is_a_tensor(value) || attribute_of(root, module_).has_value();
      const auto write = last_writes_.find(root);
      if (!has_twin || write == last_writes_.end() || write->second.first < cut) continue;
      return fmt::format("after the cut, {} changes in place a tensor of which another view is still in use",
                         write->second.second);
    }
  }
  return {};
}

ScriptGraph::Part ScriptGraph::part(size_t begin, size_t end) const {
  const auto graph = std::make_shared<jit::Graph>();
  std::unordered_map<jit::Value*, jit::Value*> copies;
  Values inputs = begin == 0 ? graph_->inputs().vec() : crossing(begin);
  if (begin > 0) inputs.insert(inputs.begin(), graph_->inputs().front());
  for (jit::Value* input : inputs) copies[input] = graph->addInput()->copyMetadata(input);

  // The values that are at hand come first, as they were before the first statement.
  jit::Node* const start = graph->insertConstant(c10::IValue())->node();
  const std::function<jit::Value*(jit::Value*)> copy_of = [&](jit::Value* value) {
    if (const auto found = copies.find(value); found != copies.end()) return found->second;
    jit::Value* const copy = graph->createClone(value->node(), copy_of)->insertBefore(start)->output();
    return copies[value] = copy;
  };
  for (size_t i = begin; i < end; ++i) {
    jit::Node* const copy = graph->appendNode(graph->createClone(statements_[i], copy_of));
    for (size_t k = 0; k < copy->outputs().size(); ++k) copies[statements_[i]->output(k)] = copy->output(k);
  }
  Values outputs = end == size() ? graph_->outputs().vec() : crossing(end);
  std::ranges::transform(outputs, outputs.begin(), copy_of);
  graph->registerOutput(end == size() ? outputs.front() : graph->appendNode(graph->createTuple(outputs))->output());

  Part part{ScriptFunction(module_, graph, /*is_part=*/true)};
  const auto is_here = [&](size_t statement) { return begin <= statement && (statement < end || end == size()); };
  for (const auto& [name, attribute] : attributes_) {
    if (std::ranges::none_of(attribute.uses, is_here)) continue;
    const bool is_table = std::ranges::any_of(attribute.lookups, is_here);
    attribute.value.visit([&](const c10::IValue& item) {
      if (!item.isTensor() || !item.toTensor().defined()) return false;
      part.state.push_back(item.toTensor());
      part.multiplied += is_table ? 0 : item.toTensor().numel();
      return false;
    });
  }
  return part;
}

}  // namespace braid::detail
