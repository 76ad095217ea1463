#include "ops/recording.h"

#include <braid/error.h>

#include "torch_internals/tensor.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <mutex>
#include <utility>

namespace braid::ops::detail {
namespace {

braid::detail::Edges edges_if_wanted(at::TensorList inputs) {
  const auto trains = [](const at::Tensor& input) { return input.defined() && input.requires_grad(); };
  if (!at::GradMode::is_enabled() || std::ranges::none_of(inputs, trains)) return {};
  return braid::detail::gradient_edges(inputs);
}

}  // namespace

Recipe recipe_from(const at::Tensor& input, std::function<at::Tensor(const at::Tensor&)> compute) {
  const auto saved = std::make_shared<braid::detail::SavedTensor>(input.detach(), /*is_output=*/false);
  return [saved, compute = std::move(compute)] { return compute(saved->unpack()); };
}

Backward::Backward(const char* name, braid::detail::Edges inputs, at::TensorList saved, FormulaOfSeveral formula)
    : Node(std::move(inputs)), name_(name), formula_(std::move(formula)) {
  for (const at::Tensor& tensor : saved) saved_.emplace_back(tensor, /*is_output=*/false);
}

Gradients Backward::apply(Gradients&& grads) {
  if (std::ranges::none_of(grads, &at::Tensor::defined)) return Gradients(num_outputs());
  if (at::GradMode::is_enabled()) {
    throw UsageError("{} has no derivative of its own; for create_graph, run the forward pass in an ops::PlainScope",
                     name_);
  }
  const std::scoped_lock lock(mutex_);
  const braid::detail::NoAutocastGuard no_autocast;
  for (at::Tensor& grad : grads) {
    if (grad.defined()) grad = grad.is_sparse() ? grad.to_dense() : grad.resolve_neg();
  }
  return formula_(*this, grads);
}

void Backward::release_variables() {
  const std::scoped_lock lock(mutex_);
  for (auto& tensor : saved_) tensor.reset_data();
  output_recipe = input_recipe = nullptr;
}

bool Backward::wants_weight_gradient(size_t input) {
  if (!should_compute_output(input)) return false;
  if (!needs(input) && input_recipe) input_recipe = [made = input_recipe()] { return made; };
  return needs(input);
}

Recipe Backward::recipe_for(const at::Tensor& tensor) {
  const auto* node = dynamic_cast<const Backward*>(tensor.grad_fn().get());
  return node != nullptr && tensor.output_nr() == 0 && tensor._version() == 0 ? node->output_recipe : nullptr;
}

at::Tensor Backward::weight_gradient(size_t input, at::IntArrayRef shape, at::ScalarType dtype, Adder add) const {
  auto* const sink = braid::detail::in_place_sink(next_edge(input));
  if (sink != nullptr && sink->try_add(add)) return {};
  // The sparse zero is known to work on the CPU. Other devices need not have sparse tensors at all.
  const bool added = braid::detail::try_accumulate(*this, input, [&](const at::Tensor& leaf) {
    at::Tensor& total = leaf.mutable_grad();
    const at::Tensor& like = total.defined() ? total : leaf;
    const bool fits = like.layout() == at::kStrided && like.is_cpu() && like.scalar_type() == dtype &&
                      like.sizes() == shape && like.is_contiguous();
    if (!fits) return false;
    const auto* keeper = dynamic_cast<braid::detail::GradientKeeper*>(braid::detail::gradient_listener(leaf).get());
    total = add(total.defined() || keeper == nullptr ? total : keeper->first_total(), dtype);
    braid::detail::bump_version(total);
    return true;
  });
  return added ? at::empty(shape, at::dtype(dtype).layout(at::kSparse)) : add({}, dtype);
}

Recording::Recording(const char* name, at::TensorList inputs) : name_(name), inputs_(edges_if_wanted(inputs)) {}

at::Tensor Recording::finish(at::Tensor output, std::vector<at::Tensor> saved, Backward::Formula formula) {
  auto of_one = [formula = std::move(formula)](Backward& node, const Gradients& grads) {
    return formula(node, grads[0]);
  };
  return finish_several({std::move(output)}, std::move(saved), std::move(of_one)).front();
}

std::vector<at::Tensor> Recording::finish_several(std::vector<at::Tensor> outputs, std::vector<at::Tensor> saved,
                                                  Backward::FormulaOfSeveral formula) {
  for (at::Tensor& output : outputs) {
    const at::Tensor computed = output;
    // Autograd would replace the node of a view once the view was changed in place.
    if (output.is_view()) output = output.variable_data();
    // A node that held its own output would never be freed.
    for (at::Tensor& tensor : saved) {
      if (records() && tensor.is_same(computed)) tensor = output.detach();
    }
  }
  if (!records()) return outputs;
  const auto node = braid::detail::make_node<Backward>(name_, std::move(inputs_), saved, std::move(formula));
  node->output_recipe = std::move(output_recipe);
  node->input_recipe = std::move(input_recipe);
  for (const at::Tensor& output : outputs) braid::detail::set_history(output, node);
  return outputs;
}

}  // namespace braid::ops::detail
