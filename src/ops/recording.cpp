#include "ops/recording.h"

#include <braid/error.h>

#include "torch_internals/autograd.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>

#include <mutex>
#include <utility>

namespace braid::ops::detail {
namespace {

using torch::autograd::AccumulateGrad;

/// The lock under which a leaf's node adds to its `.grad`, since backward passes on several threads may share a leaf.
struct LeafLock : AccumulateGrad {
  static std::mutex& of(AccumulateGrad& leaf) { return leaf.*(&LeafLock::mutex_); }
};

/// Whether a gradient sent to `leaf` would be added to `.grad`, with no hook or `autograd::grad` call seeing it first.
bool only_accumulates(AccumulateGrad& leaf) {
  if (!leaf.variable.requires_grad() || !leaf.tensor_pre_hooks().empty() || !leaf.pre_hooks().empty()) return false;
  const auto* plan = torch::autograd::get_current_graph_task_exec_info();
  if (plan == nullptr) return false;
  const auto entry = plan->find(&leaf);
  return plan->empty() || (entry != plan->end() && entry->second.needed_ && !entry->second.captures_);
}

torch::autograd::edge_list edges_if_wanted(at::TensorList inputs) {
  if (!torch::autograd::compute_requires_grad(inputs)) return {};
  return torch::autograd::collect_next_edges(inputs);
}

}  // namespace

Backward::Backward(const char* name, torch::autograd::edge_list inputs, at::TensorList saved, Formula formula)
    : Node(std::move(inputs)), name_(name), formula_(std::move(formula)) {
  for (const at::Tensor& tensor : saved) saved_.emplace_back(tensor, /*is_output=*/false);
}

Gradients Backward::apply(Gradients&& grads) {
  if (!grads[0].defined()) return Gradients(num_outputs());
  if (at::GradMode::is_enabled()) {
    throw UsageError("{} has no derivative of its own; for create_graph, run the forward pass in an ops::PlainScope",
                     name_);
  }
  const std::scoped_lock lock(mutex_);
  return formula_(*this, grads[0].is_sparse() ? grads[0].to_dense() : grads[0].resolve_neg());
}

void Backward::release_variables() {
  const std::scoped_lock lock(mutex_);
  for (auto& tensor : saved_) tensor.reset_data();
  output_recipe = input_recipe = nullptr;
}

Recipe Backward::recipe_for(const at::Tensor& tensor) {
  const auto* node = dynamic_cast<const Backward*>(tensor.grad_fn().get());
  return node != nullptr && tensor._version() == 0 ? node->output_recipe : nullptr;
}

at::Tensor Backward::weight_gradient(size_t input, at::IntArrayRef shape, at::ScalarType dtype,
                                     const Adder& add) const {
  auto* leaf = dynamic_cast<AccumulateGrad*>(next_edge(input).function.get());
  const bool watched = !post_hooks().empty() || torch::autograd::AnomalyMode::is_enabled();
  if (leaf != nullptr && !watched && only_accumulates(*leaf)) {
    const std::scoped_lock lock(LeafLock::of(*leaf));
    const at::Tensor& total = leaf->variable.grad();
    if (total.defined() && total.layout() == at::kStrided && total.is_cpu() && total.scalar_type() == dtype &&
        total.sizes() == shape && total.is_contiguous()) {
      add(total, /*blank=*/false);
      torch::autograd::impl::bump_version(total);
      return at::empty(shape, total.options().layout(at::kSparse));
    }
  }
  auto gradient = at::empty(shape, dtype);
  add(gradient, /*blank=*/true);
  return gradient;
}

Recording::Recording(const char* name, at::TensorList inputs) : name_(name), inputs_(edges_if_wanted(inputs)) {}

at::Tensor Recording::finish(at::Tensor output, std::vector<at::Tensor> saved, Backward::Formula formula) {
  if (inputs_.empty()) return output;
  // A node that held its own output would never be freed.
  for (at::Tensor& tensor : saved) {
    if (tensor.is_same(output)) tensor = output.detach();
  }
  const auto node = braid::detail::make_node<Backward>(name_, std::move(inputs_), saved, std::move(formula));
  node->output_recipe = std::move(output_recipe);
  node->input_recipe = std::move(input_recipe);
  torch::autograd::set_history(output, node);
  return output;
}

}  // namespace braid::ops::detail
