#include <braid/error.h>
#include <braid/ops/experts.h>

#include "autograd/tape.h"
#include "ops/dispatch.h"
#include "ops/gpu/kernels.h"
#include "ops/plain_experts.h"
#include "ops/recording.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>

namespace braid::ops {
namespace detail {
namespace {

/// The formula. A node's inputs are the input and then the weights. The node saves the same tensors, but not the input
/// if that has a recipe or the weights are frozen.
struct GroupedProducts {
  const Kernels* kernels;
  RowGroups groups;
  std::vector<int64_t> widths;
  int64_t experts;
  int64_t depth;

  at::Tensor forward(const at::Tensor& input, at::TensorList weights) const {
    at::Tensor output = input.new_empty({input.size(0), std::reduce(widths.begin(), widths.end())});
    const auto parts = output.split_with_sizes(widths, 1);
    const at::Tensor rows = input.contiguous();
    for (size_t i = 0; i < parts.size(); ++i)
      kernels->multiply_groups(parts[i], rows, weights[i].contiguous().mT(), groups, /*adds=*/false);
    return output;
  }

  Gradients operator()(Backward& node, const at::Tensor& grad) const {
    Gradients grads(node.num_outputs());
    const auto parts = grad.contiguous().split_with_sizes(widths, 1);
    if (node.needs(0)) {
      grads[0] = grad.new_empty({grad.size(0), depth});
      for (size_t i = 0; i < parts.size(); ++i)
        kernels->multiply_groups(grads[0], parts[i], node.saved(1 + i).contiguous(), groups, /*adds=*/i > 0);
    }
    at::Tensor input;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!node.wants_weight_gradient(1 + i)) continue;
      if (!input.defined()) input = (node.input_recipe ? node.input_recipe() : node.saved(0)).contiguous();
      const std::array shape{experts, widths[i], depth};
      const auto add = [&](const at::Tensor& total, at::ScalarType dtype) {
        const at::Tensor sum = total.defined() ? total : grad.new_empty(shape, dtype);
        kernels->sum_over_groups(sum, parts[i], input, groups, /*adds=*/total.defined());
        return sum;
      };
      grads[1 + i] = node.weight_gradient(1 + i, shape, grad.scalar_type(), add);
    }
    return grads;
  }
};

/// Returns the width of each weight's product.
std::vector<int64_t> checked_widths(const at::Tensor& input, at::TensorList weights, const at::Tensor& counts) {
  expect_layout("grouped_linear's input", input, input.dim() == 2, "[rows, in]");
  expect_layout("grouped_linear's counts", counts, counts.dim() == 1, "[experts]");
  if (counts.scalar_type() != at::kLong || !(counts.is_cpu() || counts.device() == input.device())) {
    throw UsageError("grouped_linear's counts must be Long, on the CPU or on the input's device, but are {} on {}",
                     c10::toString(counts.scalar_type()), counts.device().str());
  }
  if (weights.empty()) throw UsageError("grouped_linear needs at least one weight");
  std::vector<int64_t> widths;
  for (const at::Tensor& weight : weights) {
    expect_layout("grouped_linear's weight", weight, weight.dim() == 3, "[experts, out, in]");
    expect_shape("grouped_linear's weight", weight,
                 {counts.size(0), widths.emplace_back(weight.size(1)), input.size(1)});
  }
  return widths;
}

at::Tensor grouped_linear_op(const at::Tensor& any_input, at::TensorList any_weights, const at::Tensor& counts) {
  const std::vector<int64_t> widths = checked_widths(any_input, any_weights, counts);
  std::vector<at::Tensor> factors{autocast(any_input)};
  std::ranges::transform(any_weights, std::back_inserter(factors), autocast);
  const at::Tensor input = factors.front();
  const auto weights = at::TensorList(factors).slice(1);
  const Kernels* kernels = kernels_for(factors);
  if (kernels == nullptr) return plain::grouped_linear(input, weights, counts);

  Recording recording("GroupedLinearBackward", factors);
  const GroupedProducts products{kernels, kernels->row_groups(counts, input), widths, counts.size(0), input.size(1)};
  const auto compute = [&] { return std::vector{products.forward(input, weights)}; };
  const bool tapes = is_worth_taping(input.size(1), std::reduce(widths.begin(), widths.end()));
  const auto results = tapes ? taped("grouped_linear", compute) : compute();
  const bool trains = std::ranges::any_of(weights, &at::Tensor::requires_grad);
  if (trains) recording.input_recipe = Backward::recipe_for(input);
  if (recording.input_recipe || !trains) factors.front().reset();
  return recording.finish(results[0], std::move(factors), products);
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def("grouped_linear(Tensor input, Tensor[] weights, Tensor counts) -> Tensor", grouped_linear_op);
}

}  // namespace
}  // namespace detail

at::Tensor grouped_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& counts) {
  return detail::dispatch<detail::grouped_linear_op>("braid::grouped_linear", input, weights, counts);
}

at::Tensor counts_for_products(const at::Tensor& input, const at::Tensor& counts) {
  if (counts.is_cpu() || counts.is_meta()) return counts;
  const at::ScalarType dtype =
      detail::is_autocast(input) ? at::autocast::get_autocast_dtype(input.device().type()) : input.scalar_type();
  return detail::has_grouped_kernel(counts.device(), dtype, counts.numel()) ? counts : counts.cpu();
}

}  // namespace braid::ops
