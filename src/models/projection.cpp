#include "models/projection.h"

#include <braid/ops/ops.h>

#include "nn/parameter_state.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::detail::decoder {
namespace {

bool is_hooked(const Hookable* linear) { return linear->has_hooks(); }

at::Tensor effective_bias(const Linear* linear) { return linear->bias_has_no_effect ? at::Tensor() : linear->bias; }

at::Tensor packed_product(const at::Tensor& x, c10::ArrayRef<Linear*> projections) {
  Tensors weights;
  for (const Linear* linear : projections) weights.push_back(linear->weight);
  if (std::ranges::none_of(projections, &at::Tensor::defined, effective_bias)) return ops::packed_linear(x, weights);
  Tensors biases;
  for (const Linear* linear : projections) {
    const at::Tensor bias = effective_bias(linear);
    biases.push_back(bias.defined() ? bias : at::zeros({linear->weight.size(0)}, linear->weight.options()));
  }
  return ops::packed_linear(x, weights, at::cat(biases));
}

at::Tensor separate_products(const at::Tensor& x, c10::ArrayRef<Linear*> projections) {
  Tensors outputs;
  for (Linear* linear : projections) outputs.push_back(is_hooked(linear) ? linear->forward(x) : project(x, linear));
  return outputs.size() == 1 ? outputs.front() : at::cat(outputs, -1);
}

}  // namespace

Weighted::Weighted(const Parameter& parameter, bool has_bias)
    : weight(register_parameter("weight", parameter.tensor())) {
  if (has_bias) bias = register_parameter("bias", Parameter({weight.size(0)}, Init()).tensor());
}

LinearImpl::LinearImpl(int64_t in, int64_t out, const Init& init, bool has_bias)
    : Weighted(Parameter({out, in}, init), has_bias) {}

at::Tensor LinearImpl::forward(const at::Tensor& x) const { return ops::linear(x, weight, bias); }

bool Linear::is_plain() const { return !has_hooks() && adapter_of(weight) == nullptr; }

at::Tensor project(const at::Tensor& x, c10::ArrayRef<Linear*> projections, const at::Tensor& residual) {
  const bool hooked = std::ranges::any_of(projections, is_hooked);
  if (!hooked && projections.size() == 1) {
    return ops::linear(x, projections[0]->weight, effective_bias(projections[0]), residual);
  }
  const at::Tensor output = hooked ? separate_products(x, projections) : packed_product(x, projections);
  return residual.defined() ? residual + output : output;
}

}  // namespace braid::detail::decoder
