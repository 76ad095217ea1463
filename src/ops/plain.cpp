#include "ops/plain.h"

#include <braid/ops/ops.h>

#include "ops/dispatch.h"

#include <ATen/ATen.h>

#include <cmath>
#include <vector>

namespace braid::ops::detail::plain {

at::Tensor linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias, const at::Tensor& residual) {
  std::vector<at::Tensor> products;
  for (const auto& weight : weights) products.push_back(at::linear(input, weight, bias));
  const auto output = products.size() == 1 ? products.front() : at::cat(products, -1);
  return residual.defined() ? output + residual : output;
}

at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps) {
  const auto wide = widen(input);
  return (wide * at::rsqrt(wide.square().mean(-1, /*keepdim=*/true) + eps) * weight).to(input.scalar_type());
}

at::Tensor swiglu(const at::Tensor& gate_up) {
  const auto halves = gate_up.chunk(2, -1);
  return at::silu(halves[0]) * halves[1];
}

at::Tensor rope(const at::Tensor& input, const at::Tensor& table) {
  const auto halves = input.chunk(2, -1);
  const auto cos_sin = table.detach().unsqueeze(1).chunk(2, -1);
  const auto first = halves[0] * cos_sin[0] - halves[1] * cos_sin[1];
  const auto second = halves[1] * cos_sin[0] + halves[0] * cos_sin[1];
  return at::cat({first, second}, -1).to(input.scalar_type());
}

at::Tensor causal_attention(at::Tensor query, at::Tensor key, at::Tensor value, const at::Tensor& rope_table) {
  if (rope_table.defined()) {
    query = rope(query, rope_table);
    key = rope(key, rope_table);
  }
  // A GPU's fused attention in float32 has no grouped heads, and the other kind keeps every score.
  if (const int64_t group = query.size(2) / key.size(2); group > 1 && !query.is_cpu() && query.dtype() == at::kFloat) {
    key = key.repeat_interleave(group, 2);
    value = value.repeat_interleave(group, 2);
  }
  return at::scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2),
                                          /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true, /*scale=*/{},
                                          /*enable_gqa=*/query.size(2) != key.size(2))
      .transpose(1, 2);
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets) {
  return at::cross_entropy_loss(widen(as_matrix(logits)), targets.flatten(), /*weight=*/{}, at::Reduction::Sum,
                                kIgnoreIndex);
}

at::Tensor softmax_terms(const at::Tensor& logits, const at::Tensor& targets) {
  const auto wide = widen(logits);
  // One more column, of zeros, for the targets that are ignored.
  const auto columns = targets.masked_fill(targets == kIgnoreIndex, logits.size(-1)).unsqueeze(-1);
  return at::cat({wide.logsumexp(-1, /*keepdim=*/true), at::constant_pad_nd(wide, {0, 1}).gather(-1, columns)}, -1);
}

void adamw(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
           const AdamWStep& step) {
  const auto scaled = grad.to(param.scalar_type()) * step.grad_scale;
  exp_avg.lerp_(scaled, 1 - step.beta1);
  exp_avg_sq.mul_(step.beta2).addcmul_(scaled, scaled, 1 - step.beta2);
  const auto deviation = exp_avg_sq.sqrt().div_(std::sqrt(1 - std::pow(step.beta2, step.step))).add_(step.eps);
  param.mul_(1 - step.lr * step.weight_decay);
  param.addcdiv_(exp_avg, deviation, -step.lr / (1 - std::pow(step.beta1, step.step)));
}

}  // namespace braid::ops::detail::plain
