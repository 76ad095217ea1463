// Batch norm over the batches of several ranks.
//
// For one channel, let n, m and v be the count, mean and variance of all ranks' values x, and let z = (x - m) / s with
// s = sqrt(v + eps). The output is weight * z + bias. If g is the output's gradient, then the gradients of the bias and
// the weight are sum(g) and sum(g * z), and that of the input is
//
//   weight / s * (g - sum(g) / n - z * sum(g * z) / n).
//
// The sums in the last formula run over all ranks. Each rank keeps its own terms as the gradients of the bias and the
// weight, which data parallelism reduces later.

#include "data_parallel/global_batch_norm.h"

#include <braid/error.h>

#include "data_parallel/replica.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <fmt/ranges.h>
#include <torch/autograd.h>

namespace braid::detail {
namespace {

using torch::autograd::AutogradContext;

/// What a backward needs to reach the other ranks.
struct BatchNormCall : torch::CustomClassHolder {
  BatchNormCall(std::shared_ptr<BatchNormPeers> peers, double eps, bool is_empty)
      : peers(std::move(peers)), eps(eps), is_empty(is_empty) {}

  static c10::intrusive_ptr<BatchNormCall> in(AutogradContext* context) {
    return c10::static_intrusive_pointer_cast<BatchNormCall>(context->saved_data.at("call").toCapsule());
  }

  std::shared_ptr<BatchNormPeers> peers;
  double eps;
  bool is_empty;
};
using CallPtr = c10::intrusive_ptr<BatchNormCall>;

/// The last batch norm whose gradients this thread has summed. One thread runs all of a device's backward.
struct LastSum {
  int backward = -1;
  double weight = 1;
  std::string name;
};
thread_local LastSum last_sum;

at::Tensor sum_gradients(const at::Tensor& own, const CallPtr& call);

/// An all-reduce with derivatives of any order.
struct SumOverPeers : torch::autograd::Function<SumOverPeers> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& own, const CallPtr& call) {
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    at::Tensor sum = own.clone();
    call->peers->group.all_reduce(sum).wait();
    return sum;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    return {sum_gradients(gradients[0], BatchNormCall::in(context)), at::Tensor()};
  }
};

/// Sums terms of the ranks' gradients. `DataParallel` multiplies a rank's gradients by its weight only after backward,
/// so each term travels with its sender's weight, and the sum is divided by the receiver's.
at::Tensor sum_gradients(const at::Tensor& own, const CallPtr& call) {
  const auto replica = call->peers->replica.lock();
  // The gradient inside a gradient penalty is a term of the loss, and not yet that loss's gradient.
  const bool is_inside_loss = at::GradMode::is_enabled() && backward_has_targets();
  const double weight = replica && !is_inside_loss ? replica->use_weight() : 1;
  if (weight == 0 && !call->is_empty) {
    throw UsageError(
        "rank {} has a weight of 0, but its samples change the other ranks' results through batch norm '{}'; give a "
        "rank without weight an empty batch",
        call->peers->group.rank(), call->peers->name);
  }
  expect_batch_norm_weight(weight, call->peers->name);
  last_sum = {backward_id(), weight, call->peers->name};
  return SumOverPeers::apply(own * weight, call) / (weight == 0 ? 1 : weight);
}

/// The dimensions of `input` but the channels.
std::vector<int64_t> batch_dimensions(const at::Tensor& input) {
  std::vector<int64_t> dimensions = {0};
  for (int64_t dimension = 2; dimension < input.dim(); ++dimension) dimensions.push_back(dimension);
  return dimensions;
}

/// A view of `values` [channels] that broadcasts against `input`.
at::Tensor along_channels(const at::Tensor& values, const at::Tensor& input) {
  std::vector<int64_t> shape(input.dim() - 1, 1);
  shape[0] = values.size(0);
  return values.view(shape);
}

/// Each channel's n, m and v, as doubles.
struct Moments {
  at::Tensor count, mean, variance;
};

/// Joins the ranks' own means of x and of x squared. In doubles, the difference of those squares loses nothing that a
/// float32 variance could show.
Moments global_moments(const at::Tensor& input, const at::Tensor& mean, const at::Tensor& square, const CallPtr& call) {
  const at::Tensor own = at::stack({at::ones_like(mean), mean, square}) * (input.numel() / input.size(1));
  const at::Tensor sums = SumOverPeers::apply(own, call);
  const at::Tensor means = sums / sums[0].clamp_min(1);
  return {sums[0], means[1], (means[2] - means[1].square()).clamp_min(0)};
}

/// The same from LibTorch's fused kernel, without derivatives.
Moments fused_moments(const at::Tensor& input, const at::Tensor& weight, const CallPtr& call) {
  at::Tensor mean = at::zeros_like(weight);
  at::Tensor variance = at::zeros_like(weight);
  // The running statistics here are unused, but make the results as wide as the weight.
  if (!call->is_empty) std::tie(mean, variance) = at::batch_norm_update_stats(input.detach(), mean, variance, 0);
  mean = mean.to(at::kDouble);
  return global_moments(input, mean, variance + mean.square(), call);
}

/// weight * z + bias, in one pass over the input.
at::Tensor normalise(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, const at::Tensor& mean,
                     const at::Tensor& variance, double eps) {
  if (input.numel() == 0) return at::empty_like(input);
  return std::get<0>(at::native_batch_norm(input, weight, bias, mean, variance, /*training=*/false, 0, eps));
}

/// The gradients in operators that have derivatives themselves, for a backward with `create_graph`.
Tensors differentiable_gradients(const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& weight,
                                 const CallPtr& call) {
  const std::vector<int64_t> batch = batch_dimensions(input);
  const auto spread = [&](const at::Tensor& values) { return along_channels(values, input); };
  const at::Tensor x = input.to(at::kDouble);
  const at::Tensor g = gradient.to(at::kDouble);
  const int64_t own_count = std::max<int64_t>(input.numel() / input.size(1), 1);
  const auto [count, mean, variance] =
      global_moments(input, x.sum(batch) / own_count, x.square().sum(batch) / own_count, call);
  const at::Tensor inverse = (variance + call->eps).rsqrt();
  const at::Tensor z = (x - spread(mean)) * spread(inverse);
  const at::Tensor sums = at::stack({(g * z).sum(batch), g.sum(batch)});
  const at::Tensor means = sum_gradients(sums, call) / count.clamp_min(1);
  return {spread(weight * inverse) * (g - spread(means[1]) - z * spread(means[0])), sums[0], sums[1]};
}

struct GlobalBatchNorm : torch::autograd::Function<GlobalBatchNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias, const Moments& moments, const CallPtr& call) {
    const at::ScalarType dtype = weight.scalar_type();
    const at::Tensor mean = moments.mean.to(dtype);
    const at::Tensor variance = moments.variance.to(dtype);
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    context->save_for_backward({input, weight, moments.count.clamp_min(1).to(dtype), mean, variance});
    return normalise(input, weight, bias, mean, variance, call->eps);
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors saved = context->get_saved_variables();
    const CallPtr call = BatchNormCall::in(context);
    Tensors results = at::GradMode::is_enabled()
                          ? differentiable_gradients(gradients[0], saved[0], saved[1], call)
                          : fused_gradients(gradients[0], saved, context->needs_input_grad(0), call);
    results.resize(5);
    return results;
  }

  static Tensors fused_gradients(const at::Tensor& gradient, const Tensors& saved, bool of_input, const CallPtr& call) {
    const auto [input, weight, count, mean, variance] = std::tie(saved[0], saved[1], saved[2], saved[3], saved[4]);
    const at::Tensor inverse = (variance + call->eps).rsqrt();
    Tensors results = {at::Tensor(), at::zeros_like(weight), at::zeros_like(weight)};
    if (!call->is_empty) {
      std::tie(results[0], results[1], results[2]) = at::native_batch_norm_backward(
          gradient, input, weight, {}, {}, mean, inverse, /*train=*/true, call->eps, {false, true, true});
    }
    if (!of_input) return results;
    const at::Tensor scale = weight * inverse;
    const at::Tensor terms = sum_gradients(at::stack({results[1], results[2]}), call) * (-scale / count);
    results[0] = normalise(input, terms[0], terms[1], mean, variance, call->eps);
    results[0].addcmul_(gradient, along_channels(scale, input));
    return results;
  }
};

// Like LibTorch's kernel, this counts no new version of the statistics, which an evaluation's graph may have saved.
void update_running(const at::Tensor& running, const at::Tensor& value, const at::Tensor& rate) {
  if (running.defined()) running.variable_data().copy_(at::lerp(running.to(at::kDouble), value, rate));
}

void check_channels(const at::Tensor& input, const BatchNormArguments& arguments, const std::string& name) {
  for (const at::Tensor& tensor : {arguments.weight, arguments.bias, arguments.running_mean, arguments.running_var}) {
    if (tensor.defined() && (input.dim() < 2 || !tensor.sizes().equals({input.size(1)}))) {
      throw UsageError("batch norm '{}' takes an input of shape [batch, {}, ...], but got {}", name, tensor.numel(),
                       input.sizes().vec());
    }
  }
}

}  // namespace

void expect_batch_norm_weight(double weight, const std::string& parameter) {
  if (last_sum.weight == weight || !in_backward() || last_sum.backward != backward_id()) return;
  throw UsageError(
      "the gradient of '{}' has the weight {}, but has passed the synchronised batch norm '{}' of another model with "
      "the weight {}; put both models under DataParallel, and give both the same set_weight",
      parameter, weight, last_sum.name, last_sum.weight);
}

at::Tensor global_batch_norm(const at::Tensor& input, const BatchNormArguments& arguments,
                             const std::shared_ptr<BatchNormPeers>& peers) {
  check_channels(input, arguments, peers->name);
  if (const auto replica = peers->replica.lock(); replica && replica->is_joining()) {
    throw UsageError(
        "join cannot train batch norm '{}', which is synchronised and needs every rank in every step; let a rank that "
        "has no data run an empty batch after set_weight(0)",
        peers->name);
  }
  const auto options = input.options().dtype(at::toOpMathType(input.scalar_type()));
  const auto or_filled = [&](const at::Tensor& tensor, double value) {
    return tensor.defined() ? tensor.to(options.dtype()) : at::full({input.size(1)}, value, options);
  };
  const at::Tensor weight = or_filled(arguments.weight, 1);
  const auto call = c10::make_intrusive<BatchNormCall>(peers, arguments.eps, input.numel() == 0);

  Moments moments;
  {
    const at::NoGradGuard no_grad;
    moments = fused_moments(input, weight, call);
    const at::Tensor rate = moments.count.clamp_max(1) * arguments.momentum;
    update_running(arguments.running_mean, moments.mean, rate);
    update_running(arguments.running_var, moments.variance * moments.count / (moments.count - 1).clamp_min(1), rate);
  }
  return GlobalBatchNorm::apply(input, weight, or_filled(arguments.bias, 0), moments, call);
}

}  // namespace braid::detail
