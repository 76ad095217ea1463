// A recomputed layer is one node in the graph, with an edge to each input and to each parameter that forward used.
// When backward reaches it, it runs forward again and differentiates that inner graph. The parameters' gradients leave
// along its edges, so hooks, `autograd::grad` and data parallelism see an ordinary node. Under `create_graph` the inner
// graph is joined to the outer one and kept, since the second derivative runs through it.

#include "autograd/recomputation.h"

#include <braid/error.h>

#include "autograd/forward_context.h"
#include "autograd/gradient_sink.h"
#include "autograd/graph.h"
#include "autograd/tape.h"
#include "torch_internals/autograd.h"
#include "torch_internals/tensor.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <optional>
#include <unordered_map>

namespace braid::detail {
namespace {

// The function gets copies, since it may change its inputs in place.
Tensors run_on_copies(const RecomputedFunction& function, const Tensors& leaves) {
  // A cast that autocast had cached would belong to the graph of another run.
  const auto restore = c10::make_scope_exit(
      [cached = at::autocast::is_autocast_cache_enabled()] { at::autocast::set_autocast_cache_enabled(cached); });
  at::autocast::set_autocast_cache_enabled(false);
  return function.forward(each_defined(leaves, [](const at::Tensor& leaf) { return leaf.clone(); }));
}

/// Stands for a sink of the outer graph in the inner one. A gradient that is not added in place goes on to the leaf.
class Relay : public GradientSink {
 public:
  Relay(const Edge& leaf, GradientSink& outer) : GradientSink(leaf), outer_(outer) {}

  bool adds_in_place() const override { return true; }
  bool try_add(Adder add) override { return outer_.try_add(add); }

 private:
  Tensors apply(Tensors&& gradients) override { return std::move(gradients); }

  GradientSink& outer_;
};

class Recomputation : public Node {
 public:
  explicit Recomputation(std::shared_ptr<const RecomputedFunction> layer)
      : layer_(std::move(layer)), tape_(layer_->kept_operators) {}

  // Returns the outputs, cut loose from the graph that made them.
  Tensors first_run(const Tensors& inputs) {
    const Tensors leaves = each_defined(inputs, new_leaf);
    const uint64_t first_node = next_sequence_number();
    Tensors outputs;
    const auto run = [&] { outputs = run_on_copies(*layer_, leaves); };
    context_.emplace(inputs, layer_->buffers(), [&] { layer_->keeps_products ? tape_.record(run) : run(); });

    find_parameters(outputs, leaves, first_node);
    set_next_edges(gradient_edges(inputs));
    for (const at::Tensor& parameter : parameters_) add_next_edge(gradient_edge(parameter));
    for (const at::Tensor& leaf : leaves) inputs_.emplace_back(leaf, /*is_output=*/false);
    return each_defined(outputs, new_leaf);
  }

  std::string name() const override { return fmt::format("Recompute({})", layer_->name); }

  void release_variables() override {
    for (auto& input : inputs_) input.reset_data();
    tape_ = {};
    weight_pass_.reset();
  }

 private:
  void find_parameters(const Tensors& outputs, const Tensors& leaves, uint64_t first_node) {
    for (const auto& node : graph_nodes(gradient_edges(outputs))) {
      if (const at::Tensor* leaf = leaf_of(node.get())) {
        const auto is_this = [leaf](const at::Tensor& input) { return input.is_same(*leaf); };
        if (std::ranges::none_of(leaves, is_this)) parameters_.push_back(*leaf);
      } else if (node->sequence_nr() < first_node) {
        throw UsageError("layer '{}' cannot be recomputed: it uses a result of {} from outside; pass that as an input",
                         layer_->name, node->name());
      }
    }
  }

  Tensors apply(Tensors&& output_gradients) override {
    if (at::GradMode::is_enabled()) return differentiable_gradients(output_gradients);
    // `backward_inputs` cuts the edges to the inputs: this is the second half of a split backward.
    const auto input_edges = c10::ArrayRef(next_edges()).slice(0, inputs_.size());
    if (weight_pass_ && std::ranges::none_of(input_edges, &Edge::is_valid)) {
      return gradients(*weight_pass_->roots, Tensors(inputs_.size()));
    }

    Tensors leaves;
    for (const auto& input : inputs_) leaves.push_back(input.unpack());
    const Tensors outputs = run_again(leaves);

    if (parameters_.empty() || task_should_compute_output({{inputs_.size(), num_outputs()}})) {
      return gradients(backward_roots(outputs, output_gradients), std::move(leaves));
    }
    Tensors input_gradients;
    std::tie(input_gradients, weight_pass_) = backward_inputs(outputs, output_gradients, leaves);
    input_gradients.resize(num_outputs());
    return input_gradients;
  }

  Tensors run_again(const Tensors& inputs) {
    const bool creates_graph = at::GradMode::is_enabled();
    Tensors outputs;
    context_->restore([&] {
      forward_modes().graph_lasts = creates_graph;
      tape_.replay([&] { outputs = run_on_copies(*layer_, inputs); });
    });
    return outputs;
  }

  Tensors differentiable_gradients(const Tensors& output_gradients) {
    Tensors inputs;
    std::vector<NodePtr> joints;  // Each leads from an input of the inner graph to that input's place in the outer one.
    for (size_t i = 0; i < inputs_.size(); ++i) {
      at::Tensor& input = inputs.emplace_back(inputs_[i].unpack());
      if (!needs_gradient(input)) continue;
      set_gradient_edge(input = input.detach(), next_edge(i));
      joints.push_back(identity_node(input));
      set_history(input = input.detach(), joints.back());
    }
    const Tensors outputs = run_again(inputs);

    // Meanwhile the inner graph ends at its inputs, or a parameter's gradient would include its uses in earlier layers.
    Edges outer;
    for (const NodePtr& joint : joints) outer.push_back(std::exchange(joint->next_edges().front(), {}));
    const auto join = c10::make_scope_exit([&] {
      for (size_t i = 0; i < joints.size(); ++i) joints[i]->next_edges().front() = outer[i];
    });
    const bool for_parameters = !parameters_.empty() && task_should_compute_output({{inputs_.size(), num_outputs()}});
    if (for_parameters) inputs.insert(inputs.end(), parameters_.begin(), parameters_.end());
    Tensors results = without_parameter_hooks([&] { return gradients_with_graph(outputs, output_gradients, inputs); });
    results.resize(num_outputs());
    return results;
  }

  /// Lets the inner graph's products add to the sums of the sinks behind this node.
  void relay_sinks(const BackwardRoots& from) const {
    std::unordered_map<TensorId, GradientSink*> sinks;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      GradientSink* const sink = in_place_sink(next_edge(inputs_.size() + i));
      if (sink != nullptr && task_should_compute_output(inputs_.size() + i)) sinks.emplace(id_of(parameters_[i]), sink);
    }
    if (sinks.empty()) return;
    for (const NodePtr& node : graph_nodes(from.edges)) {
      for (Edge& edge : node->next_edges()) {
        const at::Tensor* const leaf = leaf_of(edge.function.get());
        if (leaf == nullptr || !sinks.contains(id_of(*leaf))) continue;
        const auto relay = make_node<Relay>(edge, *sinks.at(id_of(*leaf)));
        edge = {relay, relay->add_input_metadata(*leaf)};
      }
    }
  }

  // Of `leaves` and then the parameters.
  Tensors gradients(const BackwardRoots& from, Tensors leaves) const {
    relay_sinks(from);
    leaves.insert(leaves.end(), parameters_.begin(), parameters_.end());
    return without_parameter_hooks([&] { return gradients_at(from, leaves, /*keep_graph=*/false); });
  }

  // The parameters' hooks must run only once: when the gradients leave this node.
  Tensors without_parameter_hooks(c10::function_ref<Tensors()> differentiate) const {
    std::vector<std::vector<std::unique_ptr<NodePreHook>>> hooks(parameters_.size());
    const auto swap_hooks = [&] {
      for (size_t i = 0; i < hooks.size(); ++i) hooks[i].swap(tensor_hooks(parameters_[i]));
    };
    swap_hooks();
    const auto put_back = c10::make_scope_exit(swap_hooks);
    return differentiate();
  }

  std::shared_ptr<const RecomputedFunction> layer_;
  std::vector<SavedTensor> inputs_;
  Tensors parameters_;
  std::optional<ForwardContext> context_;
  ops::detail::Tape tape_;
  std::optional<WeightPass> weight_pass_;
};

}  // namespace

Tensors call_recomputed(const std::shared_ptr<const RecomputedFunction>& function, Tensors inputs) {
  if (!at::GradMode::is_enabled()) return function->forward(std::move(inputs));
  const auto node = make_node<Recomputation>(function);
  Tensors outputs = node->first_run(inputs);
  for (at::Tensor& output : outputs) {
    if (needs_gradient(output)) {
      set_history(output.requires_grad_(false), node);
    } else {
      node->add_input_metadata(Node::undefined_input());
    }
  }
  return outputs;
}

}  // namespace braid::detail
