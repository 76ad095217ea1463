// Frozen weights and their adapters as one operator.
//
// With x the input and g the output's gradient, forward computes `hidden = scale * x @ A.T` for all of the As in one
// thin product. Each weight's part of the output starts as `hidden @ B.T`, and the product with the weight adds to it.
// Backward does the same in reverse, from `scale * g @ B`. Only the gradient of A needs x, which is computed again
// where it has a recipe. With dropout, each A has an input of its own, and so a product of its own.

#include "lora/adapted_linear.h"

#include <braid/error.h>

#include "autograd/tape.h"
#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain.h"
#include "ops/recording.h"
#include "torch_internals/dispatch_modes.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>

namespace braid::ops::detail {
namespace {

at::Tensor rows_of(const at::Tensor& tensor) { return as_matrix(tensor).contiguous(); }

at::Tensor joined(at::TensorList parts, int64_t dim) { return parts.size() == 1 ? parts[0] : at::cat(parts, dim); }

at::Tensor masked(const at::Tensor& values, const at::Tensor& mask) {
  return at::native_dropout_backward(values, mask.view(values.sizes()), 1);
}

at::Tensor plain_form(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias,
                      const at::Tensor& residual, const LowRankTerms& terms) {
  std::vector<at::Tensor> hidden;
  for (size_t i = 0; i < terms.downs.size(); ++i)
    hidden.push_back(at::linear(terms.masks.empty() ? input : input * terms.masks[i], terms.downs[i]) * terms.scale);
  const at::Tensor output = plain::linear(input, weights, bias, residual);
  std::vector<at::Tensor> updates;
  for (size_t i = 0, up = 0; i < weights.size(); ++i) {
    updates.push_back(terms.down_of[i] < 0 ? output.new_zeros(with_width(input, weights[i].size(0)))
                                           : at::linear(hidden[terms.down_of[i]], terms.ups[up++]));
  }
  return output + joined(updates, -1);
}

/// The formula. A node's inputs are the input, the residual, the As and the Bs. The node saves the input unless that
/// has a recipe, `hidden`, the stacked As, the weights, the Bs and the masks.
struct AdaptedProducts {
  static constexpr size_t kInput = 0;
  static constexpr size_t kResidual = 1;
  static constexpr size_t kFirstDown = 2;
  static constexpr size_t kSavedHidden = 1;
  static constexpr size_t kSavedDowns = 2;
  static constexpr size_t kSavedWeights = 3;

  const Kernels* kernels;
  std::vector<int64_t> widths;  // Of the weights.
  std::vector<int64_t> ranks;   // Of the As.
  std::vector<int64_t> down_of;
  size_t ups;
  bool has_masks;
  double scale;

  /// Returns the output and `hidden`.
  std::vector<at::Tensor> forward(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias,
                                  const at::Tensor& residual, const at::Tensor& downs,
                                  const LowRankTerms& terms) const {
    const at::Tensor rows = rows_of(input);
    const at::Tensor hidden = input.new_empty({rows.size(0), downs.size(0)});
    const auto hiddens = hidden.split_with_sizes(ranks, 1);
    if (!has_masks) kernels->multiply(hidden, rows, downs.t(), {});
    for (size_t i = 0; i < terms.masks.size(); ++i)
      kernels->multiply(hiddens[i], masked(rows, terms.masks[i]), terms.downs[i].contiguous().t(), {});
    hidden.mul_(scale);

    const at::Tensor output = input.new_empty(with_width(input, std::reduce(widths.begin(), widths.end())));
    const auto parts = as_matrix(output).split_with_sizes(widths, 1);
    std::vector<at::Tensor> addends(parts.size());
    if (residual.defined()) {
      addends = rows_of(residual).split_with_sizes(widths, 1);
    } else if (bias.defined()) {
      addends = bias.contiguous().split_with_sizes(widths);
    }
    for (size_t i = 0, up = 0; i < parts.size(); ++i) {
      if (down_of[i] >= 0) {
        kernels->multiply(parts[i], hiddens[down_of[i]], terms.ups[up++].contiguous().t(), addends[i]);
        addends[i] = parts[i];
      }
      kernels->multiply(parts[i], rows, weights[i].contiguous().t(), addends[i]);
    }
    if (residual.defined() && bias.defined()) output.add_(bias);
    return {output, hidden};
  }

  // The adapters get their gradients even if a split backward does not ask yet. Computing those costs less than keeping
  // the input and the output's gradient until it does.
  Gradients operator()(Backward& node, const at::Tensor& grad) const {
    Gradients grads(node.num_outputs());
    if (node.needs(kResidual)) grads[kResidual] = grad;
    const auto parts = rows_of(grad).split_with_sizes(widths, 1);
    const at::Tensor of_hidden = through_ups(node, parts, grads);
    const at::Tensor downs = node.saved(kSavedDowns);
    const size_t first_mask = kSavedWeights + widths.size() + ups;
    const std::vector<int64_t> runs = has_masks ? ranks : std::vector{downs.size(0)};
    const auto of_runs = of_hidden.split_with_sizes(runs, 1);

    const at::Tensor input = rows_of(node.input_recipe ? node.input_recipe() : node.saved(0));
    const at::Tensor of_downs = at::empty_like(downs);
    const auto of_down_runs = of_downs.split_with_sizes(runs);
    for (size_t i = 0; i < runs.size(); ++i)
      kernels->multiply(of_down_runs[i], of_runs[i].t(), has_masks ? masked(input, node.saved(first_mask + i)) : input,
                        {});
    std::ranges::copy(of_downs.split_with_sizes(ranks), grads.begin() + kFirstDown);
    if (!node.needs(kInput)) return grads;

    grads[kInput] = grad.new_empty(with_width(grad, downs.size(1)));
    const at::Tensor total = as_matrix(grads[kInput]);
    if (!has_masks) kernels->multiply(total, of_hidden, downs, {});
    for (size_t i = 0; i < parts.size(); ++i) {
      kernels->multiply(total, parts[i], node.saved(kSavedWeights + i).contiguous(),
                        has_masks && i == 0 ? at::Tensor() : total);
    }
    for (size_t i = 0; has_masks && i < runs.size(); ++i) {
      const at::Tensor term = at::empty_like(total);
      kernels->multiply(term, of_runs[i], downs.split_with_sizes(runs)[i], {});
      total.add_(masked(term, node.saved(first_mask + i)));
    }
    return grads;
  }

  /// Puts the gradients of the Bs into `grads`, and returns the gradient of `x @ A.T`.
  at::Tensor through_ups(const Backward& node, const std::vector<at::Tensor>& parts, Gradients& grads) const {
    const at::Tensor hidden = node.saved(kSavedHidden);
    const auto hiddens = hidden.split_with_sizes(ranks, 1);
    const at::Tensor of_hidden = at::empty_like(hidden);
    const auto of_hiddens = of_hidden.split_with_sizes(ranks, 1);
    std::vector<at::Tensor> addends(ranks.size());
    for (size_t i = 0, up = 0; i < parts.size(); ++i) {
      const int64_t down = down_of[i];
      if (down < 0) continue;
      const at::Tensor b = node.saved(kSavedWeights + widths.size() + up).contiguous();
      kernels->multiply(of_hiddens[down], parts[i], b, std::exchange(addends[down], of_hiddens[down]));
      const at::Tensor transposed = b.new_empty({ranks[down], widths[i]});
      kernels->multiply(transposed, hiddens[down].t(), parts[i], {});
      grads[kFirstDown + ranks.size() + up++] = transposed.t().contiguous();
    }
    return of_hidden.mul_(scale);
  }
};

at::Tensor adapted_linear_op(const at::Tensor& input, at::TensorList weights, const OptionalTensor& optional_bias,
                             const OptionalTensor& optional_residual, at::TensorList downs, at::TensorList ups,
                             at::IntArrayRef down_of, at::TensorList masks, double scale) {
  const braid::detail::WithoutDispatchKey adapted_once(braid::detail::kMarkedTensorKey);
  const at::Tensor bias = optional_bias.value_or(at::Tensor());
  const at::Tensor residual = optional_residual.value_or(at::Tensor());
  const LowRankTerms terms{downs.vec(), ups.vec(), down_of.vec(), masks.vec(), scale};
  AdaptedProducts products{nullptr, {}, {}, terms.down_of, ups.size(), !masks.empty(), scale};
  expect_layout("linear's input", input, input.dim() >= 1, "[..., in]");
  for (const at::Tensor& weight : weights)
    expect_shape("linear's weight", weight, {products.widths.emplace_back(weight.size(0)), input.size(-1)});
  for (const at::Tensor& down : downs) products.ranks.push_back(down.size(0));
  const int64_t width = std::reduce(products.widths.begin(), products.widths.end());
  expect_shape("linear's bias", bias, width);
  expect_shape("linear's residual", residual, with_width(input, width));

  std::vector<at::Tensor> inputs{input, residual};
  inputs.insert(inputs.end(), downs.begin(), downs.end());
  inputs.insert(inputs.end(), ups.begin(), ups.end());
  std::vector<at::Tensor> all = inputs;
  all.insert(all.end(), weights.begin(), weights.end());
  all.push_back(bias);
  products.kernels = kernels_for(all);
  const bool is_thawed =
      std::ranges::any_of(weights, &at::Tensor::requires_grad) || (bias.defined() && bias.requires_grad());
  if (products.kernels == nullptr || is_autocast(input) || is_thawed)
    return plain_form(input, weights, bias, residual, terms);

  Recording recording("AdaptedLinearBackward", inputs);
  recording.input_recipe = Backward::recipe_for(input);
  const at::Tensor stacked = at::cat(downs);
  const auto compute = [&] { return products.forward(input, weights, bias, residual, stacked, terms); };
  const auto results = is_worth_taping(input.size(-1), width) ? taped("adapted_linear", compute) : compute();
  std::vector<at::Tensor> saved{recording.input_recipe ? at::Tensor() : input, results[1], stacked};
  for (const at::TensorList more : {weights, ups, masks}) saved.insert(saved.end(), more.begin(), more.end());
  return recording.finish(results[0], std::move(saved), products);
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def(
      "adapted_linear(Tensor input, Tensor[] weights, Tensor? bias, Tensor? residual, Tensor[] downs, Tensor[] ups, "
      "int[] down_of, Tensor[] masks, float scale) -> Tensor",
      adapted_linear_op);
}

}  // namespace

at::Tensor adapted_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias,
                          const at::Tensor& residual, const LowRankTerms& terms) {
  return dispatch<adapted_linear_op>("braid::adapted_linear", input, weights, if_defined(bias), if_defined(residual),
                                     at::TensorList(terms.downs), at::TensorList(terms.ups),
                                     at::IntArrayRef(terms.down_of), at::TensorList(terms.masks), terms.scale);
}

}  // namespace braid::ops::detail
