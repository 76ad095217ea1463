// The GPU's kernels that take one row at a time: norms, gated activations, RoPE and the softmax of the loss.

#include "gpu/launch.h"
#include "ops/dispatch.h"
#include "ops/gpu/kernels.h"

#include <ATen/ATen.h>

namespace braid::ops::detail {
namespace {

at::Tensor dense(const at::Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

at::Tensor with_dense_rows(const at::Tensor& tensor) { return tensor.stride(-1) == 1 ? tensor : tensor.contiguous(); }

/// The tensor as [outer, inner, width]. The heads of a packed projection need no copy for that.
at::Tensor as_nested_rows(const at::Tensor& tensor) {
  if (tensor.dim() < 3 || tensor.is_contiguous()) return with_dense_rows(as_matrix(tensor)).unsqueeze(1);
  return with_dense_rows(tensor.flatten(0, -3));
}

int width_of(const at::Tensor& tensor) { return static_cast<int>(tensor.size(-1)); }
int64_t rows_of(const at::Tensor& tensor) { return tensor.numel() / tensor.size(-1); }

bool has_norm_kernel(Norm kind, const at::Tensor& input) {
  return !kind.centred && input.size(-1) <= cuda::kWidestNorm && can_launch(gpu_checks().norm, input);
}

using SoftmaxStatistics = cuda::Softmax::Statistics;

/// The arguments of a softmax that runs neither pass yet.
cuda::Softmax softmax_of(gpu::Launch& launch, const at::Tensor& logits, const at::Tensor& targets, double cap) {
  return {.format = gpu::format_of(logits),
          .rows = logits.size(0),
          .classes = width_of(logits),
          .logits = launch.reads(logits),
          .targets = launch.reads<int64_t>(targets.contiguous()),
          .cap = static_cast<float>(cap)};
}

}  // namespace

bool can_launch(gpu::Check& check, const at::Tensor& tensor) {
  // The kernels count a row's elements, and the rows, in 32 bits.
  constexpr int64_t kMost = 1 << 30;
  const bool fits = tensor.dim() == 0 || (tensor.size(-1) <= kMost && rows_of(tensor) <= kMost);
  return gpu::is_kernel_dtype(tensor.scalar_type()) && fits && check.passes(tensor.device());
}

std::pair<Forward, at::Tensor> GpuKernels::add_norm(Norm kind, const at::Tensor& input, const at::Tensor& weight,
                                                    const at::Tensor& bias, const Additions& additions) const {
  if (!has_norm_kernel(kind, input)) return Kernels::add_norm(kind, input, weight, bias, additions);
  const at::Tensor rows = as_nested_rows(input);
  const at::Tensor update = dense(additions.update);
  const at::Tensor gain = dense(weight);
  const at::Tensor residual = dense(additions.residual);
  const at::Tensor sum = update.defined() ? input.new_empty(input.sizes()) : at::Tensor();
  const Forward forward{input.new_empty(input.sizes()), {input.new_empty(with_width(input, 1), at::kFloat)}};
  gpu::Launch launch;
  launch.run(cuda::RmsNorm{.format = gpu::format_of({rows, update, gain, residual}),
                           .rows = rows_of(input),
                           .width = width_of(input),
                           .input = launch.reads(rows),
                           .input_rows = gpu::row_strides(rows),
                           .update = launch.reads(update),
                           .update_scale = static_cast<float>(additions.update_scale),
                           .weight = launch.reads(gain),
                           .weight_offset = static_cast<float>(kind.weight_offset),
                           .eps = static_cast<float>(kind.eps),
                           .residual = launch.reads(residual),
                           .sum = launch.writes(sum),
                           .output = launch.writes(forward.output),
                           .rstd = launch.writes<float>(forward.state[0])});
  return {forward, sum.defined() ? sum : input};
}

std::array<at::Tensor, 3> GpuKernels::add_norm_backward(Norm kind, const at::Tensor& grad, const at::Tensor& input,
                                                        const at::Tensor& weight, at::TensorList state,
                                                        std::array<bool, 3> wanted, const at::Tensor& addend) const {
  if (!has_norm_kernel(kind, input))
    return Kernels::add_norm_backward(kind, grad, input, weight, state, wanted, addend);
  const at::Tensor rows = as_nested_rows(input);
  const at::Tensor grads = dense(grad);
  const at::Tensor gain = dense(weight);
  const at::Tensor addends = wanted[0] ? dense(addend) : at::Tensor();
  const at::Tensor of_input = wanted[0] ? grad.new_empty(grad.sizes()) : at::Tensor();
  const int64_t teams = cuda::RmsNormBackward::teams_for(rows_of(input));
  const at::Tensor terms = wanted[1] ? grad.new_empty({teams, input.size(-1)}, at::kFloat) : at::Tensor();
  gpu::Launch launch;
  launch.run(cuda::RmsNormBackward{.format = gpu::format_of({rows, grads, gain, addends}),
                                   .rows = rows_of(input),
                                   .width = width_of(input),
                                   .grad = launch.reads(grads),
                                   .input = launch.reads(rows),
                                   .input_rows = gpu::row_strides(rows),
                                   .rstd = launch.reads<float>(state[0].contiguous()),
                                   .weight = launch.reads(gain),
                                   .weight_offset = static_cast<float>(kind.weight_offset),
                                   .addend = launch.reads(addends),
                                   .grad_input = launch.writes(of_input),
                                   .weight_terms = launch.writes<float>(terms)});
  return {of_input, wanted[1] ? terms.sum(0).to(grad.scalar_type()) : at::Tensor()};
}

at::Tensor GpuKernels::gated(Gate gate, const at::Tensor& gate_up) const {
  if (!can_launch(gpu_checks().gated, gate_up)) return Kernels::gated(gate, gate_up);
  const at::Tensor pairs = dense(gate_up);
  at::Tensor output = gate_up.new_empty(with_width(gate_up, gate_up.size(-1) / 2));
  gpu::Launch launch;
  launch.run(cuda::Gated{gpu::format_of({pairs, output}), gate, rows_of(output), width_of(output), launch.reads(pairs),
                         launch.writes(output)});
  return output;
}

at::Tensor GpuKernels::gated_backward(Gate gate, const at::Tensor& grad, const at::Tensor& gate_up) const {
  if (!can_launch(gpu_checks().gated, gate_up)) return Kernels::gated_backward(gate, grad, gate_up);
  const at::Tensor grads = dense(grad);
  const at::Tensor pairs = dense(gate_up);
  at::Tensor result = gate_up.new_empty(gate_up.sizes());
  gpu::Launch launch;
  launch.run(cuda::GatedBackward{gpu::format_of({grads, pairs}), gate, rows_of(grad), width_of(grad),
                                 launch.reads(grads), launch.reads(pairs), launch.writes(result)});
  return result;
}

void GpuKernels::rotate(std::span<const Rotation> rotations, bool inverse) const {
  if (rotations.empty()) return;
  if (!can_launch(gpu_checks().rope, rotations.front().input)) {
    for (const auto& [output, input, table] : rotations)
      output.copy_(table.defined() ? Kernels::rope(input, table, inverse) : input);
    return;
  }
  gpu::Launch launch;
  cuda::Rope kernel{.direction = inverse ? -1.0F : 1.0F};
  std::vector<at::Tensor> tensors;
  std::vector<int64_t> pairs;
  for (const auto& [output, any_input, any_table] : rotations) {
    const at::Tensor input = with_dense_rows(any_input);
    const at::Tensor table = dense(any_table);
    tensors.insert(tensors.end(), {input, output, table});
    pairs.push_back(table.defined() ? table.size(-1) / 2 : 0);
    kernel.tokens = std::max(kernel.tokens, input.size(0) * input.size(1));
    kernel.parts[kernel.count++] = {
        .tokens = input.size(0) * input.size(1),
        .heads = static_cast<int>(input.size(2)),
        .head_dim = width_of(input),
        .pairs = static_cast<int>(pairs.back()),
        .table = launch.reads<float>(table),
        .input = launch.reads(input),
        .input_tokens = gpu::row_strides(input),
        .input_head_stride = input.stride(2),
        .output = launch.writes(output),
        .output_tokens = gpu::row_strides(output),
        .output_head_stride = output.stride(2),
        .table_rows = static_cast<uint32_t>(table.defined() ? table.numel() / table.size(-1) : 1)};
  }
  kernel.format = gpu::format_of(tensors, pairs);
  launch.run(kernel);
}

at::Tensor GpuKernels::rope(const at::Tensor& input, const at::Tensor& table, bool inverse) const {
  if (!can_launch(gpu_checks().rope, input)) return Kernels::rope(input, table, inverse);
  const Rotation rotation{input.new_empty(input.sizes()), input, table};
  rotate({&rotation, 1}, inverse);
  return rotation.output;
}

at::Tensor GpuKernels::softmax_statistics(const at::Tensor& logits, const at::Tensor& targets) const {
  if (!can_launch(gpu_checks().softmax, logits)) return Kernels::softmax_statistics(logits, targets);
  at::Tensor statistics = logits.new_empty({logits.size(0), 3}, at::kFloat);
  loss_chunk(dense(logits), targets, /*cap=*/0, statistics, /*differentiates=*/false);
  return statistics;
}

at::Tensor GpuKernels::softmax_backward(const at::Tensor& logits, const at::Tensor& targets,
                                        const at::Tensor& statistics, const at::Tensor& factors, double cap,
                                        bool may_overwrite) const {
  if (!can_launch(gpu_checks().softmax, logits))
    return Kernels::softmax_backward(logits, targets, statistics, factors, cap, may_overwrite);
  const at::Tensor rows = dense(logits);
  at::Tensor gradient = may_overwrite ? rows : rows.new_empty(rows.sizes());
  gpu::Launch launch;
  cuda::Softmax kernel = softmax_of(launch, rows, targets, cap);
  kernel.known_statistics = launch.reads<SoftmaxStatistics>(dense(statistics));
  kernel.factors = launch.reads<float>(dense(factors));
  kernel.gradient = launch.writes(gradient);
  launch.run(kernel);
  return gradient;
}

at::Tensor GpuKernels::loss_chunk(const at::Tensor& logits, const at::Tensor& targets, double cap,
                                  const at::Tensor& statistics, bool differentiates) const {
  if (!can_launch(gpu_checks().softmax, logits))
    return Kernels::loss_chunk(logits, targets, cap, statistics, differentiates);
  gpu::Launch launch;
  cuda::Softmax kernel = softmax_of(launch, logits, targets, cap);
  kernel.statistics = launch.writes<SoftmaxStatistics>(statistics);
  if (cap > 0) kernel.capped = launch.writes(logits);
  if (differentiates) kernel.gradient = launch.writes(logits);
  launch.run(kernel);
  return logits;
}

}  // namespace braid::ops::detail
