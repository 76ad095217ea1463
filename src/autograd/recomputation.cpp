// A recomputed layer is one node in the graph, with an edge to each input and to each parameter that forward used.
// When backward reaches it, it runs forward again and differentiates that inner graph. The parameters' gradients leave
// along its edges, so hooks, `autograd::grad` and data parallelism see an ordinary node.

#include <braid/nn/recompute.h>

#include "autograd/forward_context.h"
#include "autograd/graph.h"
#include "autograd/tape.h"

#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>
#include <optional>

namespace braid {
namespace {

using detail::each_defined;
using detail::needs_gradient;

struct Recomputed {
  std::string name;
  Layer::Forward forward;
  std::shared_ptr<torch::nn::Module> module;
  Recompute mode;

  // The layer gets copies, since it may change its inputs in place.
  Tensors run(const Tensors& leaves) const {
    // A cast that autocast had cached would belong to the graph of another run.
    const auto restore = c10::make_scope_exit(
        [cached = at::autocast::is_autocast_cache_enabled()] { at::autocast::set_autocast_cache_enabled(cached); });
    at::autocast::set_autocast_cache_enabled(false);
    return forward(each_defined(leaves, [](const at::Tensor& leaf) { return leaf.clone(); }));
  }
};

class Recomputation : public torch::autograd::Node {
 public:
  explicit Recomputation(std::shared_ptr<const Recomputed> layer) : layer_(std::move(layer)) {}

  // Returns the outputs, cut loose from the graph that made them.
  Tensors first_run(const Tensors& inputs) {
    const Tensors leaves = each_defined(inputs, detail::new_leaf);
    const uint64_t first_node = at::sequence_number::peek();
    Tensors outputs;
    const auto run = [&] { outputs = layer_->run(leaves); };
    surroundings_.emplace(*layer_->module, inputs,
                          [&] { layer_->mode == Recompute::Selective ? tape_.record(run) : run(); });

    find_parameters(outputs, leaves, first_node);
    set_next_edges(torch::autograd::collect_next_edges(inputs, parameters_));
    for (const at::Tensor& leaf : leaves) inputs_.emplace_back(leaf, /*is_output=*/false);
    return each_defined(outputs, detail::new_leaf);
  }

  std::string name() const override { return fmt::format("Recompute({})", layer_->name); }

  void release_variables() override {
    for (auto& input : inputs_) input.reset_data();
    tape_ = {};
    weight_pass_.reset();
  }

 private:
  void find_parameters(const Tensors& outputs, const Tensors& leaves, uint64_t first_node) {
    for (const auto& node : detail::graph_nodes(torch::autograd::collect_next_edges(outputs))) {
      if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node.get())) {
        const auto is_this = [leaf](const at::Tensor& input) { return input.is_same(leaf->variable); };
        if (std::ranges::none_of(leaves, is_this)) parameters_.push_back(leaf->variable);
      } else if (node->sequence_nr() < first_node) {
        throw UsageError("layer '{}' cannot be recomputed: it uses a result of {} from outside; pass that as an input",
                         layer_->name, node->name());
      }
    }
  }

  Tensors apply(Tensors&& output_gradients) override {
    if (at::GradMode::is_enabled()) {
      throw UsageError("layer '{}' is recomputed, and so has no second derivative; do not recompute it", layer_->name);
    }
    // `backward_inputs` cuts the edges to the inputs: this is the second half of a split backward.
    const auto input_edges = c10::ArrayRef(next_edges()).slice(0, inputs_.size());
    if (weight_pass_ && std::ranges::none_of(input_edges, &torch::autograd::Edge::is_valid)) {
      return gradients(*weight_pass_, Tensors(inputs_.size()));
    }

    Tensors leaves;
    for (const auto& input : inputs_) leaves.push_back(input.unpack());
    Tensors outputs;
    surroundings_->reenact([&] { tape_.replay([&] { outputs = layer_->run(leaves); }); });

    if (parameters_.empty() || task_should_compute_output({{inputs_.size(), num_outputs()}})) {
      return gradients(detail::backward_roots(outputs, output_gradients), std::move(leaves));
    }
    Tensors input_gradients;
    std::tie(input_gradients, weight_pass_) = backward_inputs(outputs, output_gradients, leaves);
    input_gradients.resize(num_outputs());
    return input_gradients;
  }

  // Of `leaves` and then the parameters. The parameters' hooks must run only once: when the gradients leave this node.
  Tensors gradients(const WeightPass& from, Tensors leaves) const {
    std::vector<std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>> hooks(parameters_.size());
    const auto swap_hooks = [&] {
      for (size_t i = 0; i < hooks.size(); ++i) hooks[i].swap(torch::autograd::impl::hooks(parameters_[i]));
    };
    swap_hooks();
    const auto put_back = c10::make_scope_exit(swap_hooks);
    leaves.insert(leaves.end(), parameters_.begin(), parameters_.end());
    return detail::gradients_at(from, leaves, /*keep_graph=*/false);
  }

  std::shared_ptr<const Recomputed> layer_;
  std::vector<torch::autograd::SavedVariable> inputs_;
  Tensors parameters_;
  std::optional<detail::Surroundings> surroundings_;
  ops::detail::Tape tape_;
  std::optional<WeightPass> weight_pass_;
};

Tensors forward_and_forget(const std::shared_ptr<const Recomputed>& layer, Tensors inputs) {
  if (!at::GradMode::is_enabled()) return layer->forward(std::move(inputs));
  const auto node = detail::make_node<Recomputation>(layer);
  Tensors outputs = node->first_run(inputs);
  for (at::Tensor& output : outputs) {
    if (needs_gradient(output)) {
      torch::autograd::set_history(output.requires_grad_(false), node);
    } else {
      node->add_input_metadata(torch::autograd::Node::undefined_input());
    }
  }
  return outputs;
}

}  // namespace

void recompute(const Layer& layer, Recompute mode) {
  if (mode == Recompute::None) return;
  layer.wrap([&](Layer::Forward inner) {
    return std::bind_front(forward_and_forget,
                           std::make_shared<const Recomputed>(
                               Recomputed{layer.name(), std::move(inner), layer.module().shared_from_this(), mode}));
  });
}

void recompute(const Layers& layers, Recompute mode) {
  for (const Layer& layer : layers) recompute(layer, mode);
}

}  // namespace braid
