// The operators whose kernels take one row at a time. Sums across rows are taken over fixed runs and then in order, so
// they do not depend on how the rows are dealt to threads.

#include <braid/ops/ops.h>

#include "kernels/cpu/kernels.h"
#include "ops/dispatch.h"
#include "ops/fused.h"
#include "ops/recording.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace braid::ops::detail::fused {
namespace {

/// The elements that one call of a kernel takes from a tensor that has no rows to speak of.
constexpr int64_t kFlatRun = 1 << 14;

/// A tensor as contiguous float32 rows along its last dimension: the tensor itself if it is that already.
class Rows {
 public:
  Rows() = default;
  explicit Rows(const at::Tensor& tensor)
      : tensor_(widen(tensor).contiguous()), data_(tensor_.data_ptr<float>()), width_(tensor_.size(-1)) {}

  /// New rows, shaped as `like` but `width` long.
  static Rows blank(const at::Tensor& like, int64_t width) {
    auto shape = like.sizes().vec();
    shape.back() = width;
    return Rows(at::empty(shape, at::kFloat));
  }

  int64_t count() const { return tensor_.numel() / width_; }
  int64_t width() const { return width_; }
  /// Null if there are no rows.
  float* operator[](int64_t row) const { return data_ + row * width_; }
  /// Undefined if there are no rows.
  at::Tensor as(at::ScalarType dtype) const { return tensor_.defined() ? tensor_.to(dtype) : tensor_; }

  template <typename Body>
  void for_each(const Body& body) const {
    parallel_each(count(), width_, body);
  }

 private:
  at::Tensor tensor_;
  float* data_ = nullptr;
  int64_t width_ = 0;
};

Recipe recipe_from(const at::Tensor& input, std::function<at::Tensor(const at::Tensor&)> compute) {
  const auto saved = std::make_shared<torch::autograd::SavedVariable>(input.detach(), /*is_output=*/false);
  return [saved, compute = std::move(compute)] { return compute(saved->unpack()); };
}

at::Tensor normalised(const at::Tensor& weight, float eps, const at::Tensor& input) {
  const Rows inputs(input);
  const Rows weights(weight);
  const Rows outputs = Rows::blank(input, inputs.width());
  inputs.for_each([&](int64_t row) { cpu::rms_norm(inputs[row], weights[0], eps, outputs[row], inputs.width()); });
  return outputs.as(input.scalar_type());
}

at::Tensor gated(const at::Tensor& gate_up) {
  const Rows pairs(gate_up);
  const Rows outputs = Rows::blank(gate_up, pairs.width() / 2);
  pairs.for_each([&](int64_t row) { cpu::swiglu(pairs[row], outputs[row], outputs.width()); });
  return outputs.as(gate_up.scalar_type());
}

Gradients rms_norm_backward(Backward& node, const at::Tensor& grad, float eps) {
  constexpr int64_t kRun = 32;
  const Rows grads(grad);
  const Rows inputs(node.saved(0));
  const int64_t count = grads.count();
  const int64_t width = grads.width();
  const int64_t runs = pieces(count, kRun);
  const Rows weight = node.needs(0) ? Rows(node.saved(1)) : Rows();
  const Rows grad_inputs = node.needs(0) ? Rows::blank(grad, width) : Rows();
  // Even if a split backward does not ask yet: it costs less than keeping the input and the gradient until it does.
  const bool trains = node.should_compute_output(1);
  const Rows partial_sums = trains ? Rows(at::zeros({runs, width}, at::kFloat)) : Rows();
  parallel_each(runs, kRun * width, [&](int64_t run) {
    for (int64_t row = run * kRun; row < std::min(count, (run + 1) * kRun); ++row) {
      cpu::rms_norm_backward(grads[row], inputs[row], weight[0], eps, grad_inputs[row], partial_sums[run], width);
    }
  });
  return {grad_inputs.as(grad.scalar_type()),
          trains ? partial_sums.as(at::kFloat).sum(0).to(grad.scalar_type()) : at::Tensor()};
}

at::Tensor rotated(const at::Tensor& input, const at::Tensor& table, float direction) {
  const Rows heads(input);
  const Rows angles(table);
  const Rows outputs = Rows::blank(input, heads.width());
  const int64_t length = input.size(1);
  const int64_t per_position = input.size(2);
  heads.for_each([&](int64_t row) {
    cpu::rope(heads[row], angles[row / per_position % length], direction, outputs[row], heads.width());
  });
  return outputs.as(input.scalar_type());
}

/// `row_grads(row, target)` returns the gradients of a row's two `softmax_terms`. The node has saved the logits, the
/// targets and the normalisers.
template <typename RowGrads>
Gradients softmax_backward(Backward& node, const RowGrads& row_grads) {
  const auto input = node.saved(0);
  const auto targets = node.saved(1);
  const Rows logits(input);
  const Rows normalisers(node.saved(2));
  const Rows grads = Rows::blank(input, logits.width());
  const auto* target = targets.const_data_ptr<int64_t>();
  logits.for_each([&](int64_t row) {
    const auto [of_sum, of_target] = row_grads(row, target[row]);
    if (of_sum == 0) {
      std::fill_n(grads[row], grads.width(), 0.0F);
    } else {
      cpu::scaled_softmax(logits[row], {normalisers[row][0], normalisers[row][1]}, of_sum, grads[row], grads.width());
    }
    if (target[row] != kIgnoreIndex) grads[row][target[row]] += of_target;
  });
  return {grads.as(input.scalar_type())};
}

Gradients cross_entropy_backward(Backward& node, const at::Tensor& grad) {
  return softmax_backward(node, [scale = grad.item<float>()](int64_t /*row*/, int64_t target) {
    return std::pair(target == kIgnoreIndex ? 0 : scale, -scale);
  });
}

Gradients softmax_terms_backward(Backward& node, const at::Tensor& grad) {
  const Rows grads(grad);
  return softmax_backward(node,
                          [&](int64_t row, int64_t /*target*/) { return std::pair(grads[row][0], grads[row][1]); });
}

at::Tensor sum_in_order(const std::vector<double>& terms, at::ScalarType dtype) {
  return at::scalar_tensor(std::accumulate(terms.begin(), terms.end(), 0.0), dtype);
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps) {
  Recording recording("RmsNormBackward", {input, weight});
  const auto epsilon = static_cast<float>(eps);
  // With a copy of the weight, which a sharded layer may have given up by then.
  if (recording.records())
    recording.output_recipe = recipe_from(input, std::bind_front(normalised, weight.clone(), epsilon));
  return recording.finish(
      normalised(weight, epsilon, input), {input, weight},
      [epsilon](Backward& node, const at::Tensor& grad) { return rms_norm_backward(node, grad, epsilon); });
}

at::Tensor swiglu(const at::Tensor& gate_up) {
  Recording recording("SwigluBackward", gate_up);
  if (recording.records()) recording.output_recipe = recipe_from(gate_up, gated);
  return recording.finish(gated(gate_up), {gate_up}, [](Backward& node, const at::Tensor& grad) {
    const Rows grads(grad);
    const Rows inputs(node.saved(0));
    const Rows results = Rows::blank(grad, inputs.width());
    inputs.for_each([&](int64_t row) { cpu::swiglu_backward(grads[row], inputs[row], results[row], grads.width()); });
    return Gradients{results.as(grad.scalar_type())};
  });
}

at::Tensor rope(const at::Tensor& input, const at::Tensor& table) {
  Recording recording("RopeBackward", input);
  return recording.finish(rotated(input, table, 1), {table}, [](Backward& node, const at::Tensor& grad) {
    return Gradients{rotated(grad, node.saved(0), -1)};
  });
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets) {
  Recording recording("CrossEntropyBackward", logits);
  const Rows rows(logits);
  const Rows normalisers = Rows::blank(logits, 2);
  const auto* target = targets.const_data_ptr<int64_t>();
  std::vector<double> losses(rows.count());
  rows.for_each([&](int64_t row) {
    if (target[row] == kIgnoreIndex) return;
    const auto [max, sum] = cpu::normaliser(rows[row], rows.width());
    normalisers[row][0] = max;
    normalisers[row][1] = sum;
    losses[row] = std::log(static_cast<double>(sum)) + (static_cast<double>(max) - rows[row][target[row]]);
  });
  return recording.finish(sum_in_order(losses, at::kFloat), {logits, targets, normalisers.as(at::kFloat)},
                          cross_entropy_backward);
}

at::Tensor softmax_terms(const at::Tensor& logits, const at::Tensor& targets) {
  Recording recording("SoftmaxTermsBackward", logits);
  const Rows rows(logits);
  const Rows normalisers = Rows::blank(logits, 2);
  const Rows terms = Rows::blank(logits, 2);
  const auto* target = targets.const_data_ptr<int64_t>();
  rows.for_each([&](int64_t row) {
    const auto [max, sum] = cpu::normaliser(rows[row], rows.width());
    normalisers[row][0] = max;
    normalisers[row][1] = sum;
    terms[row][0] = max + std::log(sum);
    terms[row][1] = target[row] == kIgnoreIndex ? 0 : rows[row][target[row]];
  });
  return recording.finish(terms.as(at::kFloat), {logits, targets, normalisers.as(at::kFloat)}, softmax_terms_backward);
}

at::Tensor sum_of_squares(const at::Tensor& tensor) {
  const Rows flat(tensor.flatten());
  std::vector<double> sums(pieces(flat.width(), kFlatRun));
  parallel_each(std::ssize(sums), kFlatRun, [&](int64_t run) {
    sums[run] = cpu::sum_of_squares(flat[0] + run * kFlatRun, std::min(kFlatRun, flat.width() - run * kFlatRun));
  });
  return sum_in_order(sums, at::kDouble);
}

void adamw(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
           const AdamWStep& step) {
  const cpu::AdamWFactors factors{
      .grad_scale = static_cast<float>(step.grad_scale),
      .one_minus_beta1 = static_cast<float>(1 - step.beta1),
      .beta2 = static_cast<float>(step.beta2),
      .one_minus_beta2 = static_cast<float>(1 - step.beta2),
      .deviation_scale = static_cast<float>(1 / std::sqrt(1 - std::pow(step.beta2, step.step))),
      .eps = static_cast<float>(step.eps),
      .decay = static_cast<float>(1 - step.lr * step.weight_decay),
      .step_size = static_cast<float>(step.lr / (1 - std::pow(step.beta1, step.step)))};
  const Rows grads(grad.flatten());
  auto* values = param.mutable_data_ptr<float>();
  auto* means = exp_avg.mutable_data_ptr<float>();
  auto* squares = exp_avg_sq.mutable_data_ptr<float>();
  parallel_each(pieces(grads.width(), kFlatRun), kFlatRun, [&](int64_t run) {
    const int64_t at = run * kFlatRun;
    cpu::adamw(values + at, grads[0] + at, means + at, squares + at, factors, std::min(kFlatRun, grads.width() - at));
  });
  for (const at::Tensor& written : {param, exp_avg, exp_avg_sq}) torch::autograd::impl::bump_version(written);
}

}  // namespace braid::ops::detail::fused
