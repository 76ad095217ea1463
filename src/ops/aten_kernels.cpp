// The kernels as calls of LibTorch's operators. None of them makes the host wait for a GPU.

#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>

namespace braid::ops::detail {
namespace {

/// Computes each chunk of attention again and differentiates it at once, so that only one chunk's scores exist at a
/// time.
void sum_chunk_gradients(const at::Tensor& grad, const Qkv& rotated, const AttentionOptions& options,
                         const Qkv& totals) {
  for (const at::Tensor& total : totals) {
    if (total.defined()) total.zero_();
  }
  for (const plain::QueryChunk& chunk : plain::query_chunks(rotated[0].size(1), options)) {
    Qkv leaves;
    for (size_t i = 0; i < leaves.size(); ++i) leaves[i] = chunk.part(rotated, i).detach().requires_grad_();
    const at::Tensor output = [&] {
      const at::AutoGradMode with_gradients(true);
      return plain::attend_chunk(leaves, chunk, options);
    }();
    const auto terms =
        braid::detail::run_grad(braid::detail::gradient_edges(output), {grad.narrow(1, chunk.query, chunk.queries)},
                                braid::detail::gradient_edges(leaves), /*keep_graph=*/false);
    for (size_t i = 0; i < totals.size(); ++i) {
      if (totals[i].defined()) chunk.part(totals, i).add_(terms[i]);
    }
  }
}

}  // namespace

void Kernels::multiply(at::Tensor output, const at::Tensor& left, const at::Tensor& right,
                       const at::Tensor& addend) const {
  if (output.scalar_type() == left.scalar_type()) {
    addend.defined() ? at::addmm_out(output, addend, left, right) : at::mm_out(output, left, right);
  } else {
    const at::Tensor product = at::mm(left, right);
    addend.defined() ? at::add_out(output, addend, product) : output.copy_(product);
  }
}

at::Tensor Kernels::sum_rows(const at::Tensor& matrix) const { return matrix.sum(0); }

at::Tensor Kernels::embedding_backward(at::Tensor total, const at::Tensor& grad, const at::Tensor& tokens,
                                       int64_t vocabulary, std::optional<int64_t> padding_row) const {
  const auto gradient =
      at::embedding_dense_backward(grad, tokens, vocabulary, padding_row.value_or(-1), /*scale_grad_by_freq=*/false);
  return total.defined() ? total.add_(gradient) : gradient;
}

Forward Kernels::norm(Norm kind, const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) const {
  if (kind.centred) {
    const auto [output, mean, rstd] = at::native_layer_norm(input, weight.sizes(), weight, if_defined(bias), kind.eps);
    return {output, {mean, rstd}};
  }
  const at::Tensor gain = kind.gain(weight);
  const auto [output, rstd] = at::_fused_rms_norm(input.to(gain.scalar_type()), gain.sizes(), gain, kind.eps);
  return {output.to(input.scalar_type()), {rstd}};
}

std::array<at::Tensor, 3> Kernels::norm_backward(Norm kind, const at::Tensor& grad, const at::Tensor& input,
                                                 const at::Tensor& weight, at::TensorList state,
                                                 std::array<bool, 3> wanted) const {
  // LibTorch's kernels take the shapes of the weight's and the bias's gradients from a weight and a bias.
  const at::Tensor scale = kind.gain(weight.defined() ? weight : input.new_ones({input.size(-1)}));
  if (kind.centred) {
    const auto [of_input, of_weight, of_bias] = at::native_layer_norm_backward(
        grad.contiguous(), input, scale.sizes(), state[0], state[1], scale, scale, wanted);
    return {of_input, of_weight, of_bias};
  }
  const auto dtype = scale.scalar_type();
  const auto [of_input, of_weight] = at::_fused_rms_norm_backward(
      grad.to(dtype).contiguous(), input.to(dtype), scale.sizes(), state[0], scale, {wanted[0], wanted[1]});
  return {wanted[0] ? of_input.to(grad.scalar_type()) : at::Tensor(),
          wanted[1] ? of_weight.to(grad.scalar_type()) : at::Tensor()};
}

std::pair<Forward, at::Tensor> Kernels::add_norm(Norm kind, const at::Tensor& input, const at::Tensor& weight,
                                                 const at::Tensor& bias, const Additions& additions) const {
  const at::Tensor sum = additions.update.defined() ? input.add(additions.update, additions.update_scale) : input;
  const Forward forward = norm(kind, sum, weight, bias);
  if (additions.residual.defined()) forward.output.add_(additions.residual);
  return {forward, sum};
}

std::array<at::Tensor, 3> Kernels::add_norm_backward(Norm kind, const at::Tensor& grad, const at::Tensor& input,
                                                     const at::Tensor& weight, at::TensorList state,
                                                     std::array<bool, 3> wanted, const at::Tensor& addend) const {
  std::array<at::Tensor, 3> grads = norm_backward(kind, grad, input, weight, state, wanted);
  if (wanted[0] && addend.defined()) grads[0].add_(addend);
  return grads;
}

at::Tensor Kernels::gated(Gate gate, const at::Tensor& gate_up) const { return plain::gated(gate, gate_up); }

at::Tensor Kernels::gated_backward(Gate gate, const at::Tensor& grad, const at::Tensor& gate_up) const {
  const auto halves = gate_up.chunk(2, -1);
  const auto of_gate = gate == Gate::Silu ? at::silu_backward(grad * halves[1], halves[0])
                                          : at::gelu_backward(grad * halves[1], halves[0], "tanh");
  return at::cat({of_gate, grad * plain::activate(gate, halves[0])}, -1);
}

at::Tensor Kernels::gelu_tanh(const at::Tensor& input) const { return at::gelu(input, "tanh"); }

at::Tensor Kernels::gelu_tanh_backward(const at::Tensor& grad, const at::Tensor& input) const {
  return at::gelu_backward(grad, input, "tanh");
}

at::Tensor Kernels::rope(const at::Tensor& input, const at::Tensor& table, bool inverse) const {
  const auto cos_sin = table.chunk(2, -1);
  return plain::rope(input, inverse ? at::cat({cos_sin[0], -cos_sin[1]}, -1) : table);
}

bool Kernels::prefers_plain_attention(const Qkv& qkv, const AttentionOptions& options) const {
  return plain::is_simply_causal(qkv, options);
}

Forward Kernels::attention(const Qkv& qkv, const AttentionOptions& options) const {
  return {plain::attention(qkv, options).contiguous()};
}

void Kernels::attention_backward(const at::Tensor& grad, const Qkv& qkv, const AttentionOptions& options,
                                 const Forward& /*forward*/, const Qkv& grads) const {
  Qkv totals = grads;
  for (at::Tensor& total : totals) {
    if (total.defined() && total.scalar_type() != at::kFloat) total = total.new_empty(total.sizes(), at::kFloat);
  }
  sum_chunk_gradients(grad, plain::rotate(qkv, options), options, totals);
  for (const size_t i : {0, 1}) {
    const at::Tensor table = plain::rope_rows(qkv, i, options);
    if (totals[i].defined() && table.defined()) totals[i].copy_(rope(totals[i], table, /*inverse=*/true));
  }
  for (size_t i = 0; i < grads.size(); ++i) {
    if (!totals[i].is_same(grads[i])) grads[i].copy_(totals[i]);
  }
}

at::Tensor Kernels::soft_cap(const at::Tensor& logits, double cap) const {
  return logits.copy_(widen(logits).div_(cap).tanh_().mul_(cap));
}

at::Tensor Kernels::softmax_statistics(const at::Tensor& logits, const at::Tensor& targets) const {
  const auto columns = targets.unsqueeze(1);
  const auto max = widen(logits.amax(1, /*keepdim=*/true));
  const auto ignored = columns == kIgnoreIndex;
  // Any other negative target stays as it is, for `gather` to refuse.
  const auto chosen = widen(logits.gather(1, columns.masked_fill(ignored, 0))).masked_fill_(ignored, 0);
  return at::cat({max, (logits - max).exp_().sum(1, /*keepdim=*/true), chosen}, 1);
}

at::Tensor Kernels::sum_losses(const at::Tensor& statistics, const at::Tensor& targets) const {
  const auto columns = statistics.unbind(1);
  return (columns[1].log() + (columns[0] - columns[2])).masked_fill_(targets == kIgnoreIndex, 0).sum();
}

at::Tensor Kernels::softmax_backward(const at::Tensor& logits, const at::Tensor& targets, const at::Tensor& statistics,
                                     const at::Tensor& factors, double cap, bool may_overwrite) const {
  const auto columns = targets.unsqueeze(1);
  const auto max = statistics.narrow(1, 0, 1);
  const auto slopes = cap > 0 ? (1 - (widen(logits) / cap).square_()).clamp_min_(0) : at::Tensor();
  const auto grads = may_overwrite && logits.scalar_type() == at::kFloat ? logits.sub_(max) : logits - max;
  grads.exp_().mul_(factors.narrow(1, 0, 1) / statistics.narrow(1, 1, 1));
  grads.scatter_add_(1, columns.clamp_min(0), factors.narrow(1, 1, 1).masked_fill(columns == kIgnoreIndex, 0));
  if (slopes.defined()) grads.mul_(slopes);
  return may_overwrite ? logits.copy_(grads) : grads.to(logits.scalar_type());
}

at::Tensor Kernels::loss_chunk(const at::Tensor& logits, const at::Tensor& targets, double cap,
                               const at::Tensor& statistics, bool differentiates) const {
  at::Tensor capped = cap > 0 ? soft_cap(logits, cap) : logits;
  statistics.copy_(softmax_statistics(capped, targets));
  if (!differentiates) return capped;
  return softmax_backward(capped, targets, statistics, loss_factors(targets), cap, /*may_overwrite=*/true);
}

void Kernels::adamw(std::span<const AdamWUpdate> updates) const {
  for (const auto& [param, grad, exp_avg, exp_avg_sq, step] : updates) {
    const at::Tensor scaled = (step.grad_scale == 1 ? grad : grad * step.grad_scale).to(at::kFloat).contiguous();
    at::_fused_adamw_(param, scaled, exp_avg, exp_avg_sq, {}, param.new_full({}, step.step), step.lr, step.beta1,
                      step.beta2, step.weight_decay, step.eps, /*amsgrad=*/false, /*maximize=*/false);
  }
}

at::Tensor Kernels::sum_of_squares(at::TensorList tensors) const {
  std::vector<at::Tensor> norms;
  for (const at::Tensor& tensor : tensors) norms.push_back(at::linalg_vector_norm(widen(tensor)));
  return at::stack(norms).to(at::kDouble).square().sum();
}

}  // namespace braid::ops::detail
