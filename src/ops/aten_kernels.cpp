// The kernels for any device, as calls of LibTorch's own. None of them makes the host wait for the device.

#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>

namespace braid::ops::detail {

void Kernels::multiply(at::Tensor output, const at::Tensor& left, const at::Tensor& right,
                       const at::Tensor& addend) const {
  if (output.scalar_type() == left.scalar_type()) {
    addend.defined() ? at::addmm_out(output, addend, left, right) : at::mm_out(output, left, right);
  } else if (!output.is_cpu()) {
    // LibTorch has products with a wider result only for CUDA.
    addend.defined() ? at::addmm_out(output, addend, left, right, output.scalar_type())
                     : at::mm_out(output, left, right, output.scalar_type());
  } else {
    Kernels::multiply(output, widen(left), widen(right), addend);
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
                                                 const at::Tensor& weight, const std::array<at::Tensor, 2>& state,
                                                 std::array<bool, 3> wanted) const {
  // LibTorch's kernels take the shapes of the weight's and the bias's gradients from a weight and a bias.
  const at::Tensor scale = kind.gain(weight.defined() ? weight : input.new_ones({input.size(-1)}));
  if (kind.centred) {
    // Only CUDA's kernel is known to sum the rows of a narrow dtype in float32.
    const auto operand = [](const at::Tensor& tensor) { return tensor.is_cpu() ? widen(tensor) : tensor; };
    const auto [of_input, of_weight, of_bias] =
        at::native_layer_norm_backward(operand(grad).contiguous(), operand(input), scale.sizes(), operand(state[0]),
                                       operand(state[1]), operand(scale), operand(scale), wanted);
    return {of_input, of_weight, of_bias};
  }
  const auto as_wanted = [&](const at::Tensor& of_input, const at::Tensor& of_weight) {
    return std::array<at::Tensor, 3>{wanted[0] ? of_input.to(grad.scalar_type()) : at::Tensor(),
                                     wanted[1] ? of_weight.to(grad.scalar_type()) : at::Tensor()};
  };
  // LibTorch has this kernel only for CUDA.
  if (!input.is_cpu()) {
    const auto dtype = scale.scalar_type();
    const auto [of_input, of_weight] = at::_fused_rms_norm_backward(
        grad.to(dtype).contiguous(), input.to(dtype), scale.sizes(), state[0], scale, {wanted[0], wanted[1]});
    return as_wanted(of_input, of_weight);
  }
  const auto normalised = widen(input) * state[0];
  const auto scaled = widen(grad) * scale;
  const auto of_input = (scaled - normalised * (scaled * normalised).mean(-1, /*keepdim=*/true)) * state[0];
  return as_wanted(of_input, as_matrix(grad * normalised).sum(0));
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

// Computes each chunk again and differentiates it at once, so that only one chunk's scores exist at a time.
void Kernels::attention_backward(const at::Tensor& grad, const Qkv& qkv, const AttentionOptions& options,
                                 const Forward& /*forward*/, const Qkv& grads) const {
  const Qkv rotated = plain::rotate(qkv, options);
  for (const at::Tensor& total : grads) {
    if (total.defined()) total.zero_();
  }
  for (const plain::QueryChunk& chunk : plain::query_chunks(qkv[0].size(1), options)) {
    Qkv leaves;
    for (size_t i = 0; i < leaves.size(); ++i) leaves[i] = chunk.part(rotated, i).detach().requires_grad_();
    const at::Tensor output = [&] {
      const at::AutoGradMode with_gradients(true);
      return plain::attend_chunk(leaves, chunk, options);
    }();
    const auto terms =
        braid::detail::run_grad(braid::detail::gradient_edges(output), {grad.narrow(1, chunk.query, chunk.queries)},
                                braid::detail::gradient_edges(leaves), /*keep_graph=*/false);
    for (size_t i = 0; i < grads.size(); ++i) {
      if (grads[i].defined()) chunk.part(grads, i).add_(terms[i]);
    }
  }
  for (const size_t i : {0, 1}) {
    if (!grads[i].defined() || !options.rope_table.defined()) continue;
    const auto table = options.rope_table.narrow(0, i == 0 ? options.query_offset : 0, grads[i].size(1));
    grads[i].copy_(rope(grads[i], table, /*inverse=*/true));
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

void Kernels::adamw(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg,
                    const at::Tensor& exp_avg_sq, const AdamWStep& step) const {
  const at::Tensor scaled = (step.grad_scale == 1 ? grad : grad * step.grad_scale).to(at::kFloat).contiguous();
  at::_fused_adamw_(param, scaled, exp_avg, exp_avg_sq, {}, param.new_full({}, step.step), step.lr, step.beta1,
                    step.beta2, step.weight_decay, step.eps, /*amsgrad=*/false, /*maximize=*/false);
}

at::Tensor Kernels::sum_of_squares(const at::Tensor& tensor) const {
  return at::linalg_vector_norm(widen(tensor)).to(at::kDouble).square();
}

}  // namespace braid::ops::detail
