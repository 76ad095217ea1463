// The operators' entry points: each checks its arguments, and chooses the fused or the plain form. They are registered
// as composite operators, so autograd sees the chosen form while a tracer sees only the operator.

#include <braid/error.h>
#include <braid/ops/adamw.h>
#include <braid/ops/ops.h>

#include "ops/dispatch.h"
#include "ops/fused.h"
#include "ops/plain.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/library.h>

namespace braid::ops {
namespace detail {
namespace {

void expect_shape(std::string_view what, const at::Tensor& tensor, at::IntArrayRef shape) {
  if (tensor.defined() && tensor.sizes() != shape) {
    throw UsageError("{} must have shape {}, but has {}", what, shape.vec(), tensor.sizes().vec());
  }
}

void expect_layout(std::string_view what, const at::Tensor& tensor, bool fits, std::string_view layout) {
  if (!fits) throw UsageError("{} must have shape {}, but has {}", what, layout, tensor.sizes().vec());
}

/// Whether to run LibTorch's own fused form, which a GPU has.
bool is_on_gpu(const at::Tensor& tensor) { return !tensor.is_cpu() && !tensor.is_meta() && !PlainScope::active(); }

bool can_index(const at::Tensor& indices) { return indices.is_cpu() && indices.numel() > 0; }

void check_rope_table(const at::Tensor& table, const at::Tensor& heads) {
  if (!table.defined()) return;
  if (heads.size(3) % 2 != 0) throw UsageError("RoPE needs an even head size, but got {}", heads.size(3));
  expect_shape("the RoPE table", table, {heads.size(1), heads.size(3)});
  if (table.scalar_type() != at::kFloat || table.device() != heads.device()) {
    throw UsageError("the RoPE table must be Float on {}, but is {} on {}", heads.device().str(),
                     c10::toString(table.scalar_type()), table.device().str());
  }
}

at::Tensor products(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias,
                    const at::Tensor& residual) {
  expect_layout("linear's input", input, input.dim() >= 1, "[..., in]");
  if (weights.empty()) throw UsageError("packed_linear needs at least one weight");
  auto shape = input.sizes().vec();
  shape.back() = 0;
  for (const auto& weight : weights) {
    expect_layout("linear's weight", weight, weight.dim() == 2, "[out, in]");
    expect_shape("linear's weight", weight, {weight.size(0), input.size(-1)});
    shape.back() += weight.size(0);
  }
  expect_shape("linear's bias", bias, shape.back());
  expect_shape("linear's residual", residual, shape);
  std::vector<at::Tensor> all{input, bias, residual};
  all.insert(all.end(), weights.begin(), weights.end());
  return (can_fuse(all) ? fused::linear : plain::linear)(input, weights, bias, residual);
}

at::Tensor linear_op(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                     const OptionalTensor& residual) {
  return products(input, weight, bias.value_or(at::Tensor()), residual.value_or(at::Tensor()));
}

at::Tensor packed_linear_op(const at::Tensor& input, at::TensorList weights) {
  return products(input, weights, {}, {});
}

at::Tensor embedding_op(const at::Tensor& tokens, const at::Tensor& weight, std::optional<int64_t> padding_row) {
  expect_layout("embedding's weight", weight, weight.dim() == 2, "[vocabulary, dim]");
  const auto indices = checked_indices("token", tokens, weight.size(0));
  if (padding_row && (*padding_row < 0 || *padding_row >= weight.size(0)))
    throw UsageError("embedding's padding row must be from 0 to {}, but is {}", weight.size(0) - 1, *padding_row);
  if (can_fuse(weight) && can_index(indices)) return fused::embedding(indices, weight, padding_row);
  return at::embedding(weight, indices, padding_row.value_or(-1));
}

at::Tensor rms_norm_op(const at::Tensor& input, const at::Tensor& weight, double eps) {
  expect_layout("rms_norm's input", input, input.dim() >= 1, "[..., dim]");
  expect_shape("rms_norm's weight", weight, input.size(-1));
  if (is_on_gpu(input)) return at::rms_norm(input, weight.sizes(), weight, eps);
  return (can_fuse({input, weight}) ? fused::rms_norm : plain::rms_norm)(input, weight, eps);
}

at::Tensor swiglu_op(const at::Tensor& gate_up) {
  expect_layout("swiglu's input", gate_up, gate_up.dim() >= 1 && gate_up.size(-1) % 2 == 0, "[..., 2 * width]");
  return (can_fuse(gate_up) ? fused::swiglu : plain::swiglu)(gate_up);
}

at::Tensor rope_op(const at::Tensor& input, const at::Tensor& table) {
  expect_layout("rope's input", input, input.dim() == 4, "[batch, seq, heads, head_dim]");
  check_rope_table(table, input);
  return (can_fuse(input) ? fused::rope : plain::rope)(input, table);
}

void check_head_counts(int64_t heads, int64_t kv_heads) {
  if (heads < 0 || kv_heads < 0 || (kv_heads == 0 ? heads != 0 : heads == 0 || heads % kv_heads != 0)) {
    throw UsageError("attention's {} heads must be a multiple of its {} key and value heads", heads, kv_heads);
  }
}

at::Tensor attention_op(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        const OptionalTensor& rope_table) {
  expect_layout("attention's query", query, query.dim() == 4, "[batch, seq, heads, head_dim]");
  expect_layout("attention's key", key, key.dim() == 4, "[batch, seq, kv_heads, head_dim]");
  expect_shape("attention's key", key, {query.size(0), query.size(1), key.size(2), query.size(3)});
  expect_shape("attention's value", value, key.sizes());
  check_head_counts(query.size(2), key.size(2));
  const auto table = rope_table.value_or(at::Tensor());
  check_rope_table(table, query);
  if (can_fuse({query, key, value})) return fused::causal_attention(query, key, value, table);
  return plain::causal_attention(query, key, value, table);
}

at::Tensor packed_attention_op(const at::Tensor& qkv, int64_t heads, int64_t kv_heads,
                               const OptionalTensor& rope_table) {
  check_head_counts(heads, kv_heads);
  const int64_t all_heads = heads + 2 * kv_heads;
  // A tensor-parallel rank may be left without heads.
  if (qkv.dim() == 3 && all_heads == 0 && qkv.size(2) == 0) return qkv.clone();
  if (qkv.dim() != 3 || all_heads == 0 || qkv.size(2) % all_heads != 0) {
    throw UsageError("attention's qkv must have shape [batch, seq, ({} + 2 * {}) * head_dim], but has {}", heads,
                     kv_heads, qkv.sizes().vec());
  }
  const auto by_head = qkv.unflatten(2, {all_heads, qkv.size(2) / all_heads});
  const auto table = rope_table.value_or(at::Tensor());
  check_rope_table(table, by_head);
  if (can_fuse(qkv)) return fused::packed_causal_attention(qkv, heads, kv_heads, table);
  const auto parts = by_head.split_with_sizes({heads, kv_heads, kv_heads}, 2);
  return plain::causal_attention(parts[0], parts[1], parts[2], table).flatten(2);
}

at::Tensor checked_targets(const at::Tensor& logits, const at::Tensor& targets) {
  expect_layout("the logits", logits, logits.dim() >= 1, "[..., classes]");
  expect_shape("the targets", targets, logits.sizes().slice(0, logits.dim() - 1));
  return checked_indices("target", targets, logits.size(-1), kIgnoreIndex);
}

at::Tensor cross_entropy_op(const at::Tensor& logits, const at::Tensor& targets) {
  const auto indices = checked_targets(logits, targets);
  return (can_fuse(logits) && can_index(indices) ? fused::cross_entropy : plain::cross_entropy)(logits, indices);
}

at::Tensor softmax_terms_op(const at::Tensor& logits, const at::Tensor& targets) {
  const auto indices = checked_targets(logits, targets);
  return (can_fuse(logits) && can_index(indices) ? fused::softmax_terms : plain::softmax_terms)(logits, indices);
}

void adamw_op(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
              double lr, double beta1, double beta2, double eps, double weight_decay, int64_t count,
              double grad_scale) {
  if (count < 1) throw UsageError("adamw counts steps from 1, but got step {}", count);
  expect_shape("adamw's gradient", grad, param.sizes());
  expect_shape("adamw's first moment", exp_avg, param.sizes());
  expect_shape("adamw's second moment", exp_avg_sq, param.sizes());
  const at::NoGradGuard no_grad;
  const AdamWStep step{lr, beta1, beta2, eps, weight_decay, count, grad_scale};
  const bool in_place = param.scalar_type() == at::kFloat && param.is_contiguous() && exp_avg.is_contiguous() &&
                        exp_avg_sq.is_contiguous();
  if (in_place && is_on_gpu(param) && param.numel() > 0) {
    const at::Tensor scaled = (grad_scale == 1 ? grad : grad * grad_scale).to(at::kFloat).contiguous();
    return at::_fused_adamw_(param, scaled, exp_avg, exp_avg_sq, {}, param.new_full({}, count), lr, beta1, beta2,
                             weight_decay, eps, /*amsgrad=*/false, /*maximize=*/false);
  }
  const bool fuse = in_place && can_fuse({param, exp_avg, exp_avg_sq}) && can_fuse(grad);
  (fuse ? fused::adamw : plain::adamw)(param, grad, exp_avg, exp_avg_sq, step);
}

at::Tensor sum_of_squares_op(const at::Tensor& tensor) {
  const at::NoGradGuard no_grad;
  if (!tensor.is_cpu()) return at::linalg_vector_norm(widen(tensor)).to(at::kDouble).square();
  return can_fuse(tensor) ? fused::sum_of_squares(tensor) : widen(tensor).square().sum(at::kDouble);
}

// In the entry points' source, because a linker drops the members of a static library that nothing refers to.
TORCH_LIBRARY(braid, library) {
  library.def("linear(Tensor input, Tensor weight, Tensor? bias, Tensor? residual) -> Tensor", linear_op);
  library.def("packed_linear(Tensor input, Tensor[] weights) -> Tensor", packed_linear_op);
  library.def("embedding(Tensor tokens, Tensor weight, int? padding_row) -> Tensor", embedding_op);
  library.def("rms_norm(Tensor input, Tensor weight, float eps) -> Tensor", rms_norm_op);
  library.def("swiglu(Tensor gate_up) -> Tensor", swiglu_op);
  library.def("rope(Tensor input, Tensor table) -> Tensor", rope_op);
  library.def("causal_attention(Tensor query, Tensor key, Tensor value, Tensor? rope_table) -> Tensor", attention_op);
  library.def("packed_causal_attention(Tensor qkv, int heads, int kv_heads, Tensor? rope_table) -> Tensor",
              packed_attention_op);
  library.def("cross_entropy(Tensor logits, Tensor targets) -> Tensor", cross_entropy_op);
  library.def("softmax_terms(Tensor logits, Tensor targets) -> Tensor", softmax_terms_op);
  library.def(
      "adamw(Tensor(a!) param, Tensor grad, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, float lr, float beta1, "
      "float beta2, float eps, float weight_decay, int step, float grad_scale) -> ()",
      adamw_op);
  library.def("sum_of_squares(Tensor tensor) -> Tensor", sum_of_squares_op);
}

}  // namespace
}  // namespace detail

using detail::dispatch;
using detail::if_defined;

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                  const at::Tensor& residual) {
  return dispatch<detail::linear_op>("braid::linear", input, weight, if_defined(bias), if_defined(residual));
}

at::Tensor packed_linear(const at::Tensor& input, at::TensorList weights) {
  return dispatch<detail::packed_linear_op>("braid::packed_linear", input, weights);
}

at::Tensor embedding(const at::Tensor& tokens, const at::Tensor& weight, std::optional<int64_t> padding_row) {
  return dispatch<detail::embedding_op>("braid::embedding", tokens, weight, padding_row);
}

at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps) {
  return dispatch<detail::rms_norm_op>("braid::rms_norm", input, weight, eps);
}

at::Tensor swiglu(const at::Tensor& gate_up) { return dispatch<detail::swiglu_op>("braid::swiglu", gate_up); }

at::Tensor rope(const at::Tensor& input, const at::Tensor& table) {
  return dispatch<detail::rope_op>("braid::rope", input, table);
}

at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& rope_table) {
  return dispatch<detail::attention_op>("braid::causal_attention", query, key, value, if_defined(rope_table));
}

at::Tensor packed_causal_attention(const at::Tensor& qkv, int64_t heads, int64_t kv_heads,
                                   const at::Tensor& rope_table) {
  return dispatch<detail::packed_attention_op>("braid::packed_causal_attention", qkv, heads, kv_heads,
                                               if_defined(rope_table));
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets) {
  return dispatch<detail::cross_entropy_op>("braid::cross_entropy", logits, targets);
}

at::Tensor softmax_terms(const at::Tensor& logits, const at::Tensor& targets) {
  return dispatch<detail::softmax_terms_op>("braid::softmax_terms", logits, targets);
}

void adamw(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
           const AdamWStep& step) {
  dispatch<detail::adamw_op>("braid::adamw", param, grad, exp_avg, exp_avg_sq, step.lr, step.beta1, step.beta2,
                             step.eps, step.weight_decay, step.step, step.grad_scale);
}

at::Tensor sum_of_squares(const at::Tensor& tensor) {
  return dispatch<detail::sum_of_squares_op>("braid::sum_of_squares", tensor);
}

}  // namespace braid::ops
