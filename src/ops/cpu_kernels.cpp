// The CPU's kernels that take one row at a time. A sum across rows is taken over fixed runs and then in order, so it
// does not depend on how the rows are dealt to threads.

#include "ops/cpu_kernels.h"

#include "kernels/cpu/rows.h"
#include "ops/cpu_rows.h"
#include "ops/dispatch.h"
#include "torch_internals/tensor.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace braid::ops::detail {
namespace {

/// The elements that one call of a kernel takes from a tensor that has no rows to speak of.
constexpr int64_t kFlatRun = 1 << 14;

}  // namespace

cpu::Target elements_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (tensor.scalar_type() == at::kBFloat16) return static_cast<cpu::Bfloat16*>(tensor.data_ptr());
  return tensor.data_ptr<float>();
}

at::Tensor CpuKernels::sum_rows(const at::Tensor& matrix) const {
  constexpr int64_t kColumns = 128;
  const Rows rows(widen(matrix));
  const Rows sums(at::empty({rows.width()}, at::kFloat));
  parallel_each(at::ceil_div(rows.width(), kColumns), rows.count() * kColumns, [&](int64_t run) {
    const int64_t first = run * kColumns;
    cpu::sum_rows(rows[0] + first, rows.count(), rows.width(), sums[0] + first,
                  std::min(kColumns, rows.width() - first));
  });
  return sums.tensor().to(matrix.scalar_type());
}

at::Tensor CpuKernels::embedding_backward(at::Tensor total, const at::Tensor& grad, const at::Tensor& tokens,
                                          int64_t vocabulary, std::optional<int64_t> padding_row) const {
  // Each token's rows are summed first, so that a frequent token is rounded to the weight's dtype once.
  const auto [seen, place] = at::_unique(tokens, /*sorted=*/true, /*return_inverse=*/true);
  const auto sums = at::zeros({seen.size(0), grad.size(1)}, at::kFloat).index_add_(0, place, widen(grad));
  if (padding_row) sums.masked_fill_(seen.eq(*padding_row).unsqueeze(1), 0);
  if (!total.defined()) total = grad.new_zeros({vocabulary, grad.size(1)});
  return total.index_add_(0, seen, sums.to(total.scalar_type()));
}

Forward CpuKernels::norm(Norm kind, const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) const {
  const Rows inputs(input);
  const Rows weights(widen(kind.gain(weight)));
  const Rows biases = bias.defined() ? Rows(widen(bias)) : Rows();
  const Rows outputs = Rows::blank(input, inputs.width());
  const auto eps = static_cast<float>(kind.eps);
  inputs.for_each([&](int64_t row) {
    if (kind.centred)
      return cpu::layer_norm(inputs.read(row), weights[0], biases[0], eps, outputs.write(row), inputs.width());
    cpu::rms_norm(inputs.read(row), weights[0], eps, outputs.write(row), inputs.width());
  });
  return {outputs.tensor()};
}

std::array<at::Tensor, 3> CpuKernels::norm_backward(Norm kind, const at::Tensor& grad, const at::Tensor& input,
                                                    const at::Tensor& weight, at::TensorList /*state*/,
                                                    std::array<bool, 3> wanted) const {
  constexpr int64_t kRun = 32;
  const Rows grads(grad);
  const Rows inputs(input);
  const int64_t count = grads.count();
  const int64_t width = grads.width();
  const int64_t runs = at::ceil_div(count, kRun);
  const Rows weights = wanted[0] ? Rows(widen(kind.gain(weight))) : Rows();
  const Rows grad_inputs = wanted[0] ? Rows::blank(grad, width) : Rows();
  const Rows partial_sums = wanted[1] ? Rows(at::zeros({runs, width}, at::kFloat)) : Rows();
  const auto kernel = kind.centred ? cpu::layer_norm_backward : cpu::rms_norm_backward;
  parallel_each(runs, kRun * width, [&](int64_t run) {
    for (int64_t row = run * kRun; row < std::min(count, (run + 1) * kRun); ++row) {
      kernel(grads.read(row), inputs.read(row), weights[0], static_cast<float>(kind.eps), grad_inputs.write(row),
             partial_sums[run], width);
    }
  });
  const auto total = [&](const Rows& rows) { return sum_rows(as_matrix(rows.tensor())).to(grad.scalar_type()); };
  return {grad_inputs.tensor(), wanted[1] ? total(partial_sums) : at::Tensor(),
          wanted[2] ? total(grads) : at::Tensor()};
}

at::Tensor CpuKernels::gated(Gate gate, const at::Tensor& gate_up) const {
  const Rows pairs(gate_up);
  const Rows outputs = Rows::blank(gate_up, pairs.width() / 2);
  pairs.for_each([&](int64_t row) { cpu::gated(gate, pairs.read(row), outputs.write(row), outputs.width()); });
  return outputs.tensor();
}

at::Tensor CpuKernels::gated_backward(Gate gate, const at::Tensor& grad, const at::Tensor& gate_up) const {
  const Rows grads(grad);
  const Rows pairs(gate_up);
  const Rows results = Rows::blank(grad, pairs.width());
  pairs.for_each([&](int64_t row) {
    cpu::gated_backward(gate, grads.read(row), pairs.read(row), results.write(row), grads.width());
  });
  return results.tensor();
}

at::Tensor CpuKernels::gelu_tanh(const at::Tensor& input) const {
  const Rows inputs(input);
  const Rows outputs = Rows::blank(input, inputs.width());
  inputs.for_each([&](int64_t row) { cpu::gelu_tanh(inputs.read(row), outputs.write(row), inputs.width()); });
  return outputs.tensor();
}

at::Tensor CpuKernels::gelu_tanh_backward(const at::Tensor& grad, const at::Tensor& input) const {
  const Rows grads(grad);
  const Rows inputs(input);
  const Rows results = Rows::blank(grad, inputs.width());
  inputs.for_each([&](int64_t row) {
    cpu::gelu_tanh_backward(grads.read(row), inputs.read(row), results.write(row), grads.width());
  });
  return results.tensor();
}

at::Tensor CpuKernels::rope(const at::Tensor& input, const at::Tensor& table, bool inverse) const {
  const Rows heads(input);
  const Rows angles(widen(table));
  const Rows outputs = Rows::blank(input, heads.width());
  const int64_t length = table.numel() / table.size(-1);
  const int64_t per_position = input.size(2);
  heads.for_each([&](int64_t row) {
    cpu::rope(heads.read(row), angles[row / per_position % length], angles.width(), inverse ? -1 : 1,
              outputs.write(row), heads.width());
  });
  return outputs.tensor();
}

at::Tensor CpuKernels::soft_cap(const at::Tensor& logits, double cap) const {
  const Rows rows(logits);
  rows.for_each([&](int64_t row) { cpu::apply_soft_cap(rows.update(row), static_cast<float>(cap), rows.width()); });
  return rows.tensor();
}

at::Tensor CpuKernels::softmax_statistics(const at::Tensor& logits, const at::Tensor& targets) const {
  const Rows rows(logits);
  const Rows statistics(at::empty(with_width(logits, 3), at::kFloat));
  const auto* target = targets.const_data_ptr<int64_t>();
  rows.for_each([&](int64_t row) {
    WideRow values = rows.read(row);
    const auto [max, sum] = cpu::normaliser(values, rows.width());
    statistics[row][0] = max;
    statistics[row][1] = sum;
    statistics[row][2] = target[row] == kIgnoreIndex ? 0 : values[target[row]];
  });
  return statistics.tensor();
}

at::Tensor CpuKernels::sum_losses(const at::Tensor& statistics, const at::Tensor& targets) const {
  const Rows rows(statistics);
  const auto* target = targets.const_data_ptr<int64_t>();
  double total = 0;
  for (int64_t row = 0; row < targets.numel(); ++row) {
    if (target[row] == kIgnoreIndex) continue;
    total += std::log(static_cast<double>(rows[row][1])) + (static_cast<double>(rows[row][0]) - rows[row][2]);
  }
  return at::scalar_tensor(total, at::kFloat);
}

at::Tensor CpuKernels::softmax_backward(const at::Tensor& logits, const at::Tensor& targets,
                                        const at::Tensor& statistics, const at::Tensor& factors, double cap,
                                        bool may_overwrite) const {
  const Rows rows(logits);
  const Rows normalisers(statistics);
  const Rows scales(factors);
  const Rows grads = may_overwrite ? rows : Rows::blank(logits, rows.width());
  const auto* target = targets.const_data_ptr<int64_t>();
  rows.for_each([&](int64_t row) {
    const cpu::Normaliser normaliser{normalisers[row][0], normalisers[row][1]};
    const bool has_target = target[row] != kIgnoreIndex;
    WideRow values = rows.read(row);
    WideRow result = grads.write(row);
    const auto of_cap = static_cast<float>(has_target && cap > 0 ? values[target[row]] / cap : 0);
    if (scales[row][0] == 0) {
      std::fill_n(&result[0], grads.width(), 0.0F);
    } else {
      cpu::scaled_softmax(values, normaliser, scales[row][0], static_cast<float>(cap), result, grads.width());
    }
    if (has_target) result[target[row]] += scales[row][1] * std::max(1 - (of_cap * of_cap), 0.0F);
  });
  return grads.tensor();
}

at::Tensor CpuKernels::sum_of_squares(at::TensorList tensors) const {
  double total = 0;
  for (const at::Tensor& tensor : tensors) {
    const Rows flat(widen(tensor).flatten());
    std::vector<double> sums(at::ceil_div(flat.width(), kFlatRun));
    parallel_each(std::ssize(sums), kFlatRun, [&](int64_t run) {
      sums[run] = cpu::sum_of_squares(flat[0] + run * kFlatRun, std::min(kFlatRun, flat.width() - run * kFlatRun));
    });
    total += std::accumulate(sums.begin(), sums.end(), 0.0);
  }
  return at::scalar_tensor(total, at::kDouble);
}

void CpuKernels::adamw(std::span<const AdamWUpdate> updates) const {
  for (const AdamWUpdate& update : updates) {
    const AdamWFactors factors = adamw_factors(update.step);
    const Rows grads(widen(update.grad).flatten());
    auto* values = update.param.mutable_data_ptr<float>();
    auto* means = update.exp_avg.mutable_data_ptr<float>();
    auto* squares = update.exp_avg_sq.mutable_data_ptr<float>();
    parallel_each(at::ceil_div(grads.width(), kFlatRun), kFlatRun, [&](int64_t run) {
      const int64_t at = run * kFlatRun;
      cpu::adamw(values + at, grads[0] + at, means + at, squares + at, factors, std::min(kFlatRun, grads.width() - at));
    });
  }
}

}  // namespace braid::ops::detail
