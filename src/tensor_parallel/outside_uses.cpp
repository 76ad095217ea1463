#include "tensor_parallel/outside_uses.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace braid::detail {

struct OutsideUses::Model {
  std::unordered_map<const at::TensorImpl*, Parameter> parameters;
  torch::autograd::edge_list inputs;  ///< Of the forward that is running.
  bool in_weight_pass = false;
  int checked_backward = -1;
};

namespace {

using Model = OutsideUses::Model;
using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using Nodes = std::unordered_set<Node*>;

void refuse_outside_uses(const Model& model);

/// Marks the node of an output of one call of the model, and has each backward that reaches it checked.
struct OutputHook : torch::autograd::FunctionPreHook {
  OutputHook(std::shared_ptr<Model> model, edge_list inputs) : model(std::move(model)), inputs(std::move(inputs)) {}

  Tensors operator()(const Tensors& gradients) override {
    // After an input pass, the weight pass starts at nodes inside the model, which would look like a loss's.
    if (checked && model->in_weight_pass) return gradients;
    const int backward = torch::autograd::get_current_graph_task_id();
    if (std::exchange(model->checked_backward, backward) != backward) refuse_outside_uses(*model);
    return gradients;
  }

  std::shared_ptr<Model> model;
  edge_list inputs;
  bool checked = false;
};

OutputHook* output_hook(const Node& node, const Model& model) {
  for (const auto& any : node.pre_hooks()) {
    auto* const hook = dynamic_cast<OutputHook*>(any.get());
    if (hook != nullptr && hook->model.get() == &model) return hook;
  }
  return nullptr;
}

/// Adds the nodes that lie between a call's `output` and its `inputs`.
void collect_inside(const Node& output, const edge_list& inputs, Nodes& inside) {
  for (std::vector<const Node*> pending = {&output}; !pending.empty();) {
    const Node* const node = pending.back();
    pending.pop_back();
    for (const Edge& edge : node->next_edges()) {
      const bool is_input = std::ranges::find(inputs, edge) != inputs.end();
      if (edge.is_valid() && !is_input && inside.insert(edge.function.get()).second)
        pending.push_back(edge.function.get());
    }
  }
}

void refuse_edge_into(const Model& model, const Nodes& inside, const Edge& edge) {
  if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(edge.function.get())) {
    const auto found = model.parameters.find(leaf->variable.unsafeGetTensorImpl());
    if (found == model.parameters.end()) return;
    throw UsageError(
        "the loss uses '{}' outside its tensor-parallel model, which would give a wrong gradient; move that use into "
        "a layer. For an L1 or L2 penalty, use the optimiser's weight decay, or call backward on the penalty by itself",
        found->second.name());
  }
  if (!inside.contains(edge.function.get()) || output_hook(*edge.function, model) != nullptr) return;
  throw UsageError(
      "the loss uses a result of {} from inside a tensor-parallel model, whose gradient would count once for each "
      "rank; return that tensor as one more output of the model's last layer",
      edge.function->name());
}

void refuse_outside_uses(const Model& model) {
  Nodes graph = *torch::autograd::get_current_graph_task_nodes_in_graph();
  graph.insert(torch::autograd::get_current_node().get());  // A lone root is not in that set.
  Nodes inside;
  edge_list from_outside;
  for (Node* const node : graph) {
    OutputHook* const hook = output_hook(*node, model);
    if (hook == nullptr) continue;
    hook->checked = true;
    inside.insert(node);
    collect_inside(*node, hook->inputs, inside);
    std::ranges::copy(hook->inputs, std::back_inserter(from_outside));
  }
  for (Node* const node : graph) {
    if (!inside.contains(node)) std::ranges::copy(node->next_edges(), std::back_inserter(from_outside));
  }
  for (const Edge& edge : from_outside) refuse_edge_into(model, inside, edge);
}

class FirstLayerListener : public StepHooks {
 public:
  explicit FirstLayerListener(std::shared_ptr<Model> model) : model_(std::move(model)) {}

  void begin_forward(const Tensors& inputs) override { model_->inputs = torch::autograd::collect_next_edges(inputs); }

 private:
  std::shared_ptr<Model> model_;
};

class LastLayerListener : public StepHooks {
 public:
  explicit LastLayerListener(std::shared_ptr<Model> model) : model_(std::move(model)) {}

  void end_forward(const Tensors& outputs) override {
    const edge_list inputs = std::exchange(model_->inputs, {});
    for (const at::Tensor& output : outputs) {
      if (output.defined() && output.grad_fn())
        output.grad_fn()->add_pre_hook(std::make_unique<OutputHook>(model_, inputs));
    }
  }
  void begin_backward(Pass pass, bool /*last*/) override { model_->in_weight_pass = pass == Pass::Weights; }
  void end_backward(Pass /*pass*/, bool /*last*/) override { model_->in_weight_pass = false; }

 private:
  std::shared_ptr<Model> model_;
};

}  // namespace

OutsideUses::OutsideUses() : model_(std::make_shared<Model>()) {}

void OutsideUses::watch(const Layer& layer, bool first, bool last) {
  for (const Parameter& one : layer.parameters()) model_->parameters.emplace(one.tensor().unsafeGetTensorImpl(), one);
  if (first) layer.listen(std::make_shared<FirstLayerListener>(model_));
  if (last) layer.listen(std::make_shared<LastLayerListener>(model_));
}

}  // namespace braid::detail
