#include "autograd/tape.h"
#include "kernels/cpu/kernels.h"
#include "ops/dispatch.h"
#include "ops/fused.h"
#include "ops/recording.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <utility>

namespace braid::ops::detail::fused {
namespace {

/// Below this, a side is too short to repay packing the factors, or giving it a thread.
constexpr int64_t kShortestSide = 32;

cpu::Factor as_factor(const at::Tensor& matrix) {
  if (!matrix.defined()) return {};
  return {matrix.const_data_ptr<float>(), matrix.stride(0), matrix.stride(1)};
}

/// Into how many runs of rows and of columns to cut a product, so that each thread gets a piece that is nearly square.
std::pair<int64_t, int64_t> thread_grid(int64_t rows, int64_t columns) {
  const int64_t threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  const auto perimeter = [&](int64_t down) { return rows / down + columns / (threads / down); };
  int64_t best = 1;
  for (int64_t down = 2; down <= threads; ++down) {
    if (threads % down == 0 && perimeter(down) < perimeter(best)) best = down;
  }
  return {best, threads / best};
}

/// `output = left @ right + addend`, on whichever kernel is faster on this kind of processor.
void product_into(at::Tensor output, const at::Tensor& left, const at::Tensor& right, const at::Tensor& addend) {
  if (output.scalar_type() == at::kBFloat16 && !cpu::has_bfloat16_products()) {
    const at::Tensor wide = addend.defined() ? widen(addend).contiguous() : at::empty(output.sizes(), at::kFloat);
    product_into(wide, widen(left), widen(right), addend.defined() ? wide : addend);
    output.copy_(wide);
  } else if (output.scalar_type() == at::kFloat && cpu::product_beats_blas() &&
             std::min({left.size(0), left.size(1), right.size(1)}) >= kShortestSide) {
    tiled_product(output, left, right, addend);
  } else if (addend.defined()) {
    at::addmm_out(output, addend, left, right);
  } else {
    at::mm_out(output, left, right);
  }
}

at::Tensor contiguous_rows(const at::Tensor& tensor) { return as_matrix(tensor).contiguous(); }

// A linear node's inputs are the input, the bias, the residual and the weights. It saves the weights, and the input
// unless that has a recipe.
constexpr size_t kInput = 0;
constexpr size_t kBias = 1;
constexpr size_t kResidual = 2;
constexpr size_t kFirstWeight = 3;

Gradients linear_backward(Backward& node, const at::Tensor& grad, at::IntArrayRef widths, int64_t depth) {
  Gradients grads(node.num_outputs());
  const auto rows = contiguous_rows(grad);
  const auto parts = rows.split_with_sizes(widths, 1);
  if (node.needs(kInput)) {
    auto shape = grad.sizes().vec();
    shape.back() = depth;
    grads[kInput] = at::empty(shape, grad.options());
    const auto total = as_matrix(grads[kInput]);
    for (size_t i = 0; i < parts.size(); ++i) {
      product_into(total, parts[i], node.saved(1 + i).contiguous(), i == 0 ? at::Tensor() : total);
    }
  }
  if (node.needs(kBias)) grads[kBias] = rows.sum(0);
  if (node.needs(kResidual)) grads[kResidual] = grad;

  at::Tensor input;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!node.should_compute_output(kFirstWeight + i)) continue;
    // Until a split backward comes for the weights, the input takes less room than what it is made from.
    if (!node.needs(kFirstWeight + i) && node.input_recipe)
      node.input_recipe = [made = node.input_recipe()] { return made; };
    if (!node.needs(kFirstWeight + i)) continue;
    if (!input.defined()) input = contiguous_rows(node.input_recipe ? node.input_recipe() : node.saved(0));
    const auto add = [&](const at::Tensor& total, bool blank) {
      product_into(total, parts[i].t(), input, blank ? at::Tensor() : total);
    };
    grads[kFirstWeight + i] = node.weight_gradient(kFirstWeight + i, {widths[i], depth}, grad.scalar_type(), add);
  }
  return grads;
}

}  // namespace

void tiled_product(const at::Tensor& output, const at::Tensor& left, const at::Tensor& right,
                   const at::Tensor& addend) {
  const int64_t rows = output.size(0);
  const int64_t columns = output.size(1);
  const cpu::Product whole{rows,
                           columns,
                           left.size(1),
                           as_factor(left),
                           as_factor(right),
                           as_factor(addend),
                           output.mutable_data_ptr<float>(),
                           output.stride(0)};
  const auto grid = thread_grid(rows, columns);
  const int64_t height = pieces(rows, grid.first * kShortestSide) * kShortestSide;
  const int64_t width = pieces(columns, grid.second * kShortestSide) * kShortestSide;
  const int64_t across = pieces(columns, width);
  parallel_each(pieces(rows, height) * across, height * width * whole.depth, [&](int64_t piece) {
    const int64_t top = piece / across * height;
    const int64_t first = piece % across * width;
    cpu::product(whole.part(top, first, std::min(height, rows - top), std::min(width, columns - first)));
  });
}

at::Tensor linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias, const at::Tensor& residual) {
  std::vector<at::Tensor> inputs{input, bias, residual};
  const Recipe recipe = Backward::recipe_for(input);
  std::vector<at::Tensor> saved{recipe ? at::Tensor() : input};
  std::vector<int64_t> widths;
  auto shape = input.sizes().vec();
  const int64_t depth = std::exchange(shape.back(), 0);
  for (const at::Tensor& weight : weights) {
    inputs.push_back(weight);
    saved.push_back(weight);
    shape.back() += widths.emplace_back(weight.size(0));
  }

  Recording recording("LinearBackward", inputs);
  recording.input_recipe = recipe;
  const auto compute = [&] {
    const auto output = at::empty(shape, input.options());
    const auto rows = contiguous_rows(input);
    const auto parts = as_matrix(output).split_with_sizes(widths, 1);
    const auto addend = residual.defined() ? contiguous_rows(residual) : at::Tensor();
    for (size_t i = 0; i < parts.size(); ++i) product_into(parts[i], rows, weights[i].contiguous().t(), addend);
    if (bias.defined()) output.add_(bias);
    return std::vector{output};
  };
  const auto results = is_worth_taping(depth, shape.back()) ? taped("linear", compute) : compute();
  return recording.finish(results[0], std::move(saved), [widths, depth](Backward& node, const at::Tensor& grad) {
    return linear_backward(node, grad, widths, depth);
  });
}

at::Tensor embedding(const at::Tensor& tokens, const at::Tensor& weight, std::optional<int64_t> padding_row) {
  Recording recording("EmbeddingBackward", weight);
  auto shape = tokens.sizes().vec();
  shape.push_back(weight.size(1));
  const auto output = at::empty(shape, weight.options());
  auto rows = as_matrix(output);
  at::index_select_out(rows, weight, 0, tokens.flatten());

  const auto table = weight.sizes().vec();
  return recording.finish(output, {tokens}, [table, padding_row](Backward& node, const at::Tensor& grad) {
    const auto add = [&](const at::Tensor& total, bool blank) {
      // Each token's rows are summed first, so that a frequent token is rounded to the weight's dtype once.
      const auto [seen, place] = at::_unique(node.saved(0).flatten(), /*sorted=*/true, /*return_inverse=*/true);
      const auto sums = at::zeros({seen.size(0), table[1]}, at::kFloat).index_add_(0, place, widen(as_matrix(grad)));
      if (padding_row) sums.masked_fill_(seen.eq(*padding_row).unsqueeze(1), 0);
      if (blank) total.zero_();
      total.index_add_(0, seen, sums.to(total.scalar_type()));
    };
    return Gradients{node.weight_gradient(0, table, grad.scalar_type(), add)};
  });
}

}  // namespace braid::ops::detail::fused
