#include "ops/plain.h"

#include <braid/ops/ops.h>

#include "ops/dispatch.h"
#include "ops/segments.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace braid::ops::detail::plain {
namespace {

/// LibTorch's attention, under the mask `visible`, or under the causal mask if that is undefined.
at::Tensor fused_attention(Qkv qkv, const at::Tensor& visible, double scale) {
  auto& [query, key, value] = qkv;
  // A GPU's fused attention in float32, or with a mask, has no grouped heads, and the other kind keeps every score.
  const int64_t group = query.size(2) / key.size(2);
  if (group > 1 && !query.is_cpu() && (query.dtype() == at::kFloat || visible.defined())) {
    key = key.repeat_interleave(group, 2);
    value = value.repeat_interleave(group, 2);
  }
  return at::scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2),
                                          if_defined(visible), /*dropout_p=*/0, /*is_causal=*/!visible.defined(), scale,
                                          /*enable_gqa=*/query.size(2) != key.size(2))
      .transpose(1, 2);
}

}  // namespace

at::Tensor linear(const at::Tensor& input, at::TensorList weights, const at::Tensor& bias, const at::Tensor& residual) {
  std::vector<at::Tensor> products;
  int64_t first = 0;
  for (const auto& weight : weights) {
    const bool is_shared = bias.defined() && weights.size() > 1;
    products.push_back(at::linear(input, weight, is_shared ? bias.narrow(0, first, weight.size(0)) : bias));
    first += weight.size(0);
  }
  const auto output = products.size() == 1 ? products.front() : at::cat(products, -1);
  return residual.defined() ? output + residual : output;
}

at::Tensor rms_norm(Norm kind, const at::Tensor& input, const at::Tensor& weight) {
  const auto wide = widen(input);
  return (wide * at::rsqrt(wide.square().mean(-1, /*keepdim=*/true) + kind.eps) * kind.gain(weight))
      .to(input.scalar_type());
}

at::Tensor activate(Gate gate, const at::Tensor& input) {
  return gate == Gate::Silu ? at::silu(input) : at::gelu(input, "tanh");
}

at::Tensor gated(Gate gate, const at::Tensor& gate_up) {
  const auto halves = gate_up.chunk(2, -1);
  return activate(gate, halves[0]) * halves[1];
}

at::Tensor soft_cap(const at::Tensor& input, double cap) {
  return cap > 0 ? ((widen(input) / cap).tanh() * cap).to(input.scalar_type()) : input;
}

at::Tensor rope(const at::Tensor& input, const at::Tensor& table) {
  const int64_t half = table.size(-1) / 2;
  const auto parts = input.split_with_sizes({half, half, input.size(3) - (2 * half)}, -1);
  const auto cos_sin = table.detach().unsqueeze(-2).chunk(2, -1);
  const auto first = parts[0] * cos_sin[0] - parts[1] * cos_sin[1];
  const auto second = parts[1] * cos_sin[0] + parts[0] * cos_sin[1];
  return at::cat({first, second, parts[2]}, -1).to(input.scalar_type());
}

double score_scale(const at::Tensor& query, const AttentionOptions& options) {
  return options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))));
}

bool is_square(const Qkv& qkv) { return qkv[1].size(1) == qkv[0].size(1) && qkv[2].size(3) == qkv[0].size(3); }

bool is_simply_causal(const Qkv& qkv, const AttentionOptions& options) {
  return is_square(qkv) && !options.segments.defined() && (options.window == 0 || options.window >= qkv[0].size(1)) &&
         options.soft_cap == 0 && !options.dropout_mask.defined();
}

at::Tensor rope_rows(const Qkv& qkv, size_t index, const AttentionOptions& options) {
  if (index == 2 || !options.rope_table.defined()) return {};
  return options.rope_table.narrow(-2, index == 0 ? options.query_offset : 0, qkv[index].size(1));
}

Qkv rotate(const Qkv& qkv, const AttentionOptions& options) {
  if (!options.rope_table.defined()) return qkv;
  return {rope(qkv[0], rope_rows(qkv, 0, options)), rope(qkv[1], rope_rows(qkv, 1, options)), qkv[2]};
}

std::vector<QueryChunk> query_chunks(int64_t queries, const AttentionOptions& options) {
  constexpr int64_t kQueries = 256;
  const bool host_has_segments = options.segments.defined() && options.segments.is_cpu();
  const auto segments = host_has_segments ? segment_runs(options.segments) : std::nullopt;
  std::vector<QueryChunk> chunks;
  // A sequence without queries gets one empty chunk.
  for (int64_t query = 0; query == 0 || query < queries; query += kQueries) {
    const int64_t count = std::min(kQueries, queries - query);
    const int64_t position = options.query_offset + query;
    const int64_t key = std::max(segments ? earliest_key(*segments, position) : 0,
                                 options.window == 0 ? 0 : position - options.window + 1);
    chunks.push_back({query, count, key, position + count - key});
  }
  return chunks;
}

at::Tensor attend_chunk(const Qkv& parts, const QueryChunk& chunk, const AttentionOptions& options) {
  const int64_t own_key = options.query_offset + chunk.query - chunk.key;  // That of the chunk's first query.
  at::Tensor visible = at::ones({chunk.queries, chunk.keys}, parts[0].options().dtype(at::kBool)).tril_(own_key);
  if (options.window > 0 && options.window < chunk.keys) visible.triu_(own_key - options.window + 1);
  if (options.segments.defined()) {
    const auto own = options.segments.narrow(1, chunk.key, chunk.keys);
    const auto segments = (own.is_cpu() ? send_to(own, visible.device()) : own).unsqueeze(1);
    visible = visible & (segments.narrow(2, own_key, chunk.queries).unsqueeze(3) == segments.unsqueeze(2));
  }
  const double scale = score_scale(parts[0], options);
  if (options.soft_cap == 0 && !options.dropout_mask.defined()) return fused_attention(parts, visible, scale);

  const int64_t group = parts[0].size(2) / parts[1].size(2);
  const auto by_head = [&](const at::Tensor& shared) {
    return (group == 1 ? shared : shared.repeat_interleave(group, 2)).transpose(1, 2);
  };
  const at::Tensor scores = widen(parts[0].transpose(1, 2).matmul(by_head(parts[1]).mT())) * scale;
  at::Tensor weights = soft_cap(scores, options.soft_cap).masked_fill(~visible, -INFINITY).softmax(-1);
  if (options.dropout_mask.defined()) {
    const auto kept = options.dropout_mask.narrow(2, chunk.query, chunk.queries).narrow(3, chunk.key, chunk.keys);
    weights = weights * kept / (1 - options.dropout);
  }
  return weights.to(parts[2].scalar_type()).matmul(by_head(parts[2])).transpose(1, 2);
}

at::Tensor attention(const Qkv& qkv, const AttentionOptions& options) {
  const Qkv rotated = rotate(qkv, options);
  const double scale = score_scale(qkv[0], options);
  if (is_simply_causal(qkv, options)) return fused_attention(rotated, {}, scale);
  std::vector<at::Tensor> outputs;
  for (const QueryChunk& chunk : query_chunks(qkv[0].size(1), options)) {
    const Qkv parts{chunk.part(rotated, 0), chunk.part(rotated, 1), chunk.part(rotated, 2)};
    outputs.push_back(attend_chunk(parts, chunk, options));
  }
  return at::cat(outputs, 1);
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
