// `linear`, `packed_linear` and `add_bias`.

#include <braid/error.h>
#include <braid/ops/ops.h>

#include "autograd/tape.h"
#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain.h"
#include "ops/recording.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace braid::ops {
namespace detail {
namespace {

at::Tensor contiguous_rows(const at::Tensor& tensor) { return as_matrix(tensor).contiguous(); }

// A linear node's inputs are the input, the bias, the residual and the weights. The node saves the weights, and the
// input unless the input has a recipe or the weights are frozen.
constexpr size_t kInput = 0;
constexpr size_t kBias = 1;
constexpr size_t kResidual = 2;
constexpr size_t kFirstWeight = 3;

Gradients linear_backward(const Kernels& kernels, Backward& node, const at::Tensor& grad, at::IntArrayRef widths,
                          int64_t depth) {
  Gradients grads(node.num_outputs());
  const auto rows = contiguous_rows(grad);
  const auto parts = rows.split_with_sizes(widths, 1);
  if (node.needs(kInput)) {
    grads[kInput] = grad.new_empty(with_width(grad, depth));
    const auto total = as_matrix(grads[kInput]);
    for (size_t i = 0; i < parts.size(); ++i) {
      kernels.multiply(total, parts[i], node.saved(1 + i).contiguous(), i == 0 ? at::Tensor() : total);
    }
  }
  if (node.needs(kBias)) grads[kBias] = kernels.sum_rows(rows);
  if (node.needs(kResidual)) grads[kResidual] = grad;

  at::Tensor input;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!node.wants_weight_gradient(kFirstWeight + i)) continue;
    if (!input.defined()) input = contiguous_rows(node.input_recipe ? node.input_recipe() : node.saved(0));
    const auto add = [&](const at::Tensor& total, at::ScalarType dtype) {
      const at::Tensor sum = total.defined() ? total : grad.new_empty({widths[i], depth}, dtype);
      kernels.multiply(sum, parts[i].t(), input, total);
      return sum;
    };
    grads[kFirstWeight + i] = node.weight_gradient(kFirstWeight + i, {widths[i], depth}, grad.scalar_type(), add);
  }
  return grads;
}

at::Tensor products(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias,
                    const at::Tensor& residual) {
  expect_layout("linear's input", input, input.dim() >= 1, "[..., in]");
  if (weights.empty()) throw UsageError("packed_linear needs at least one weight");
  const int64_t depth = input.size(-1);
  std::vector<int64_t> widths;
  for (const auto& weight : weights) {
    expect_layout("linear's weight", weight, weight.dim() == 2, "[out, in]");
    expect_shape("linear's weight", weight, {widths.emplace_back(weight.size(0)), depth});
  }
  const auto shape = with_width(input, std::reduce(widths.begin(), widths.end()));
  expect_shape("linear's bias", bias, shape.back());
  expect_shape("linear's residual", residual, shape);

  std::vector<at::Tensor> inputs{input, bias, residual};
  inputs.insert(inputs.end(), weights.begin(), weights.end());
  const Kernels* kernels = kernels_for(inputs);
  if (kernels == nullptr || is_autocast(input)) return plain::linear(input, weights, bias, residual);

  Recording recording("LinearBackward", inputs);
  const bool trains = std::ranges::any_of(weights, &at::Tensor::requires_grad);
  if (trains) recording.input_recipe = Backward::recipe_for(input);
  std::vector<at::Tensor> saved{recording.input_recipe || !trains ? at::Tensor() : input};
  saved.insert(saved.end(), weights.begin(), weights.end());
  const auto compute = [&] {
    const auto output = input.new_empty(shape);
    const auto rows = contiguous_rows(input);
    const auto parts = as_matrix(output).split_with_sizes(widths, 1);
    std::vector<at::Tensor> addends(parts.size());
    if (residual.defined()) {
      addends = contiguous_rows(residual).split_with_sizes(widths, 1);
    } else if (bias.defined()) {
      addends = bias.contiguous().split_with_sizes(widths);
    }
    for (size_t i = 0; i < parts.size(); ++i)
      kernels->multiply(parts[i], rows, weights[i].contiguous().t(), addends[i]);
    if (residual.defined() && bias.defined()) output.add_(bias);
    return std::vector{output};
  };
  const auto results = is_worth_taping(depth, shape.back()) ? taped("linear", compute) : compute();
  return recording.finish(results[0], std::move(saved), [=](Backward& node, const at::Tensor& grad) {
    return linear_backward(*kernels, node, grad, widths, depth);
  });
}

at::Tensor linear_op(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                     const OptionalTensor& residual) {
  return products(input, weight, bias.value_or(at::Tensor()), residual.value_or(at::Tensor()));
}

at::Tensor packed_linear_op(const at::Tensor& input, at::TensorList weights, const OptionalTensor& bias) {
  return products(input, weights, bias.value_or(at::Tensor()), {});
}

at::Tensor add_bias_op(const at::Tensor& input, const at::Tensor& bias) {
  expect_layout("add_bias's input", input, input.dim() >= 1, "[..., dim]");
  expect_shape("add_bias's bias", bias, input.size(-1));
  const Kernels* kernels = kernels_for({input, bias});
  if (kernels == nullptr) return input + bias;
  Recording recording("AddBiasBackward", {input, bias});
  return recording.finish(input + bias, {}, [kernels](Backward& node, const at::Tensor& grad) {
    // Even if a split backward does not ask yet: the sum costs less than keeping the gradient until it does.
    return Gradients{grad, node.should_compute_output(1) ? kernels->sum_rows(as_matrix(grad)) : at::Tensor()};
  });
}

// Each operator is registered beside its public function, because a linker drops the members of a static library that
// nothing refers to. The operators are composite, so autograd sees the chosen form while a tracer sees the operator.
TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def("linear(Tensor input, Tensor weight, Tensor? bias, Tensor? residual) -> Tensor", linear_op);
  library.def("packed_linear(Tensor input, Tensor[] weights, Tensor? bias) -> Tensor", packed_linear_op);
  library.def("add_bias(Tensor input, Tensor bias) -> Tensor", add_bias_op);
}

}  // namespace
}  // namespace detail

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                  const at::Tensor& residual) {
  return detail::dispatch<detail::linear_op>("braid::linear", input, weight, detail::if_defined(bias),
                                             detail::if_defined(residual));
}

at::Tensor packed_linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias) {
  return detail::dispatch<detail::packed_linear_op>("braid::packed_linear", input, weights, detail::if_defined(bias));
}

at::Tensor add_bias(const at::Tensor& input, const at::Tensor& bias) {
  return detail::dispatch<detail::add_bias_op>("braid::add_bias", input, bias);
}

}  // namespace braid::ops
