#include "tensor_parallel/outside_uses.h"

#include "nn/layer_state.h"
#include "torch_internals/autograd.h"
#include "torch_internals/tensor.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace braid::detail {

struct OutsideUses::Model {
  std::unordered_map<TensorId, Parameter> parameters;
  Edges inputs;  ///< What has entered the model in the running forward.
  bool in_weight_pass = false;
  int checked_backward = -1;
};

namespace {

using Model = OutsideUses::Model;
using Nodes = std::unordered_set<Node*>;

void refuse_outside_uses(const Model& model);

/// Marks the node of an output of one call of the model, and has each backward that reaches it checked.
struct OutputHook : NodePreHook {
  OutputHook(std::shared_ptr<Model> model, Edges inputs, bool checks)
      : model(std::move(model)), inputs(std::move(inputs)), checks(checks) {}

  Tensors operator()(const Tensors& gradients) override {
    // After an input pass, the weight pass starts at nodes inside the model, which would look like a loss's.
    if (!checks || (checked && model->in_weight_pass)) return gradients;
    const int backward = backward_id();
    if (std::exchange(model->checked_backward, backward) != backward) refuse_outside_uses(*model);
    return gradients;
  }

  std::shared_ptr<Model> model;
  Edges inputs;
  bool checks;  // False for a term that an earlier layer adds to the loss, whose stage of a pipeline has no loss
                // function.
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
void collect_inside(const Node& output, const Edges& inputs, Nodes& inside) {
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
  if (const at::Tensor* leaf = leaf_of(edge.function.get())) {
    const auto found = std::ranges::find_if(model.parameters, [leaf](const auto& item) {
      return item.second.tensor().is_same(*leaf) || item.second.local().is_same(*leaf);
    });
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
  Nodes graph = backward_nodes();
  graph.insert(running_node().get());  // A lone root is not in that set.
  Nodes inside;
  Edges from_outside;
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

/// Notes the tensors that enter the model at a layer, and marks those that leave it there.
class EdgeListener : public StepHooks {
 public:
  EdgeListener(std::shared_ptr<Model> model, LayerEdge edge) : model_(std::move(model)), edge_(std::move(edge)) {}

  void begin_forward(const Tensors& inputs) override {
    if (edge_.first) model_->inputs.clear();
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Edge input = edge_.enters(i, inputs.size()) ? gradient_edge(inputs[i]) : Edge();
      if (input.is_valid()) model_->inputs.push_back(input);
    }
  }

  void end_forward(const Tensors& outputs) override {
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!edge_.leaves(i, outputs.size()) || !outputs[i].defined() || !outputs[i].grad_fn()) continue;
      outputs[i].grad_fn()->add_pre_hook(std::make_unique<OutputHook>(model_, model_->inputs, edge_.last));
    }
    if (edge_.last) model_->inputs.clear();
  }

  void begin_backward(Pass pass, bool /*last*/) override { model_->in_weight_pass = pass == Pass::Weights; }
  void end_backward(Pass /*pass*/, bool /*last*/) override { model_->in_weight_pass = false; }
  void end_step() override { model_->inputs.clear(); }

 private:
  std::shared_ptr<Model> model_;
  LayerEdge edge_;
};

}  // namespace

OutsideUses::OutsideUses() : model_(std::make_shared<Model>()) {}

void OutsideUses::watch(const Layer& layer, const LayerEdge& edge) {
  for (const Parameter& one : layer.parameters()) model_->parameters.emplace(id_of(one.tensor()), one);
  listen(layer, std::make_shared<EdgeListener>(model_, edge));
}

}  // namespace braid::detail
