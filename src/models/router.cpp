// A token's choices must be the same in a recomputation and with any number of threads. So the router uses only those
// of ATen's operators that treat each row alike, wherever a thread's share of the rows begins.

#include <braid/error.h>
#include <braid/models/router.h>
#include <braid/ops/ops.h>

#include "autograd/forward_context.h"
#include "models/log_routing.h"
#include "models/router_tokens.h"
#include "nn/replicas.h"
#include "ops/dispatch.h"
#include "torch_internals/dispatch_modes.h"

#include <ATen/ATen.h>

#include <cmath>

namespace braid {
namespace detail {

constexpr int64_t kScoresOfAGroup = 2;

class TopKImpl : public torch::nn::Module {
 public:
  explicit TopKImpl(const Routing& routing) : Module("braid::TopK"), routing_(routing) {}

  at::Tensor forward(const at::Tensor& scores, const at::Tensor& /*token_mask*/) const {
    return std::get<1>(within_best_groups(scores).topk(routing_.active, -1));
  }

 private:
  at::Tensor within_best_groups(const at::Tensor& scores) const {
    if (routing_.active_groups == routing_.groups) return scores;
    const at::Tensor grouped = scores.unflatten(-1, {routing_.groups, routing_.experts / routing_.groups});
    const at::Tensor ranks = std::get<0>(grouped.topk(kScoresOfAGroup, -1)).sum(-1);
    const at::Tensor best = std::get<1>(ranks.topk(routing_.active_groups, -1));
    const at::Tensor left_out = at::ones_like(ranks, at::kBool).scatter(-1, best, 0);
    return grouped.masked_fill(left_out.unsqueeze(-1), -INFINITY).flatten(-2);
  }

  Routing routing_;
};

}  // namespace detail

namespace {

constexpr double kTiny = 1e-20;  // Keeps a sum of sigmoids above zero, as in transformers.

/// `at::sigmoid` rounds the last few elements of each thread's share differently from the others.
at::Tensor sigmoid_of(const at::Tensor& logits) {
  constexpr double kLargestExponent = 80;
  return (logits.neg().clamp_max(kLargestExponent).exp() + 1).reciprocal();
}

/// The targets that weigh the sequences' balance losses: none beside a loss that is a mean.
at::Tensor weighing_targets(const at::Tensor& targets, const Routing& routing, const std::string& router) {
  const detail::StepLoss loss = detail::forward_modes().step_loss;
  if (loss == detail::StepLoss::Sum && routing.balance_loss > 0 && !targets.defined()) {
    throw UsageError(
        "router '{}' needs the targets, to give its balance loss the scale of a loss that is a sum; put them in "
        "Batch::named as braid::kTargets, and in a model of your own pass them on as RouterInputs::targets",
        router);
  }
  return loss == detail::StepLoss::Mean ? at::Tensor() : targets;
}

/// Returns doubles [batch, 2]: this rank's term of each sequence's weighted balance loss, and of its weight. `counts`
/// [batch, experts] are those of this rank's tokens, and `probabilities` are zero for padding.
at::Tensor balance_terms(const at::Tensor& probabilities, const at::Tensor& counts, const at::Tensor& targets,
                         int64_t active) {
  const int64_t experts = counts.size(1);
  const at::Tensor whole = detail::sum_over_sequence(
      targets.defined() ? at::cat({counts, targets.ne(ops::kIgnoreIndex).sum(1, /*keepdim=*/true)}, 1) : counts);
  const at::Tensor loads = whole.narrow(1, 0, experts);
  const auto tokens_in = [active](const at::Tensor& choices) { return choices.sum(1).to(at::kDouble) / active; };
  const at::Tensor tokens = tokens_in(loads).clamp_min(1);
  const at::Tensor token_weight = targets.defined() ? whole.select(1, experts) / tokens : tokens.reciprocal();
  // A token's probabilities sum to 1, so the mean load adds a constant, and would only add noise to the gradient.
  const at::Tensor mean = loads.sum(1).to(at::kDouble) / experts;
  const at::Tensor excess = (loads - mean.unsqueeze(1)).to(probabilities.scalar_type());
  const at::Tensor products =
      (probabilities * excess.unsqueeze(1)).sum(2).to(at::kDouble).sum(1) + (mean * tokens_in(counts));
  return at::stack({products * (token_weight * experts / tokens), tokens_in(counts) * token_weight}, 1);
}

}  // namespace

struct RouterImpl::TopK : HookedImpl<detail::TopKImpl> {
  using HookedImpl::HookedImpl;
};

void check_routing(const Routing& routing, std::string_view owner) {
  const auto& [experts, active, scores, normalize, scale, groups, active_groups, has_bias, balance_loss, jitter] =
      routing;
  if (experts < 1) throw UsageError("{} needs at least 1 expert, but has {}", owner, experts);
  if (active < 1 || active > experts) {
    throw UsageError("{} has {} experts, so from 1 to {} can be active for a token, but {} are asked for", owner,
                     experts, experts, active);
  }
  if (groups < 1 || experts % groups != 0) {
    throw UsageError("{} has {} experts, which cannot form {} equal groups; choose a number of groups that divides {}",
                     owner, experts, groups, experts);
  }
  if (active_groups < 1 || active_groups > groups) {
    throw UsageError("{} has {} groups of experts, so from 1 to {} can be active for a token, but {} are asked for",
                     owner, groups, groups, active_groups);
  }
  const int64_t size = experts / groups;
  if (active > active_groups * size) {
    throw UsageError(
        "{} sends a token to {} experts, but its active groups hold only {} x {} = {}; raise the active groups to {}",
        owner, active, active_groups, size, active_groups * size, at::ceil_div(active, size));
  }
  if (active_groups < groups && size < detail::kScoresOfAGroup) {
    throw UsageError("{} ranks a group by its 2 best experts, but has {} experts in {} groups; use fewer groups", owner,
                     experts, groups);
  }
  if (!(scale > 0 && std::isfinite(scale)))
    throw UsageError("{} needs a positive scale for the experts' weights, but has {}", owner, scale);
  if (!(balance_loss >= 0 && std::isfinite(balance_loss)))
    throw UsageError("{} needs a balance_loss of 0 or more, but has {}", owner, balance_loss);
  if (!(jitter >= 0 && jitter < 1))
    throw UsageError("{} needs a jitter of at least 0 and below 1, but has {}", owner, jitter);
}

RouterImpl::RouterImpl(int64_t dim, const Routing& routing, std::string name, const Init& init)
    : Module("braid::Router"), routing_(routing), name_(std::move(name)) {
  check_routing(routing, fmt::format("router '{}'", name_));
  if (dim < 1) throw UsageError("router '{}' needs a dim of at least 1, but has {}", name_, dim);
  weight = register_parameter("weight", Parameter({routing.experts, dim}, init).tensor());
  if (routing.has_bias)
    e_score_correction_bias = register_buffer(kRouterBias, at::zeros({routing.experts}, at::kFloat));
  top_k_ = register_module("top_k", std::make_shared<TopK>(routing));
}

Routes RouterImpl::forward(const at::Tensor& input, const RouterInputs& inputs) const {
  const auto [mask, own_targets, keys] = detail::inputs_of_own_tokens(name_, input, weight.size(1), inputs);
  const at::Tensor targets = weighing_targets(own_targets, routing_, name_);
  const detail::WithoutDispatchKey without_autocast(c10::autocast_dispatch_keyset);
  const bool jitters = is_training() && routing_.jitter > 0;
  const at::Tensor tokens = jitters ? detail::with_jitter(input, routing_.jitter, keys, name_) : input;
  const bool is_softmax = routing_.scores == Routing::Scores::Softmax;
  const at::Tensor logits = ops::linear(ops::detail::widen(tokens), ops::detail::widen(weight));
  const at::Tensor scores = is_softmax ? logits.softmax(-1) : sigmoid_of(logits);

  const at::Tensor& bias = e_score_correction_bias;
  const at::Tensor chosen = top_k_->forward(bias.defined() ? scores.detach() + bias : scores.detach(), mask);
  at::Tensor weights = scores.gather(-1, chosen);
  if (routing_.normalize) weights = weights / (weights.sum(-1, /*keepdim=*/true) + kTiny);
  if (routing_.scale != 1) weights = weights * routing_.scale;

  const at::Tensor is_padding = mask.defined() ? mask.logical_not().unsqueeze(-1) : mask;
  const auto at_padding = [&is_padding](const at::Tensor& tensor, int64_t value) {
    return is_padding.defined() ? tensor.masked_fill(is_padding, value) : tensor;
  };
  const at::Tensor choices = at_padding(chosen, -1);
  Routes routes{.tokens = tokens.flatten(0, 1), .choices = choices.flatten(0, 1), .weights = weights.flatten(0, 1)};
  const bool adds_loss = routing_.balance_loss > 0;
  if (!adds_loss && !is_training()) return routes;

  at::Tensor probabilities = adds_loss ? scores : scores.detach();
  if (!is_softmax) probabilities = probabilities / (probabilities.sum(-1, /*keepdim=*/true) + kTiny);
  const at::Tensor counts = at_padding(at::zeros_like(scores, at::kBool).scatter(-1, chosen, 1), 0).sum(1);
  const at::Tensor terms = balance_terms(at_padding(probabilities, 0), counts, targets, routing_.active);
  if (is_training()) detail::log_routing(name_, counts, terms, choices, mask, bias);
  if (adds_loss) {
    const auto sequences = static_cast<double>(targets.defined() ? 1 : std::max<int64_t>(input.size(0), 1));
    routes.balance_loss = (terms.select(1, 0).sum() * (routing_.balance_loss / sequences)).to(scores.scalar_type());
  }
  return routes;
}

NamedTensors router_biases(const Layers& layers) {
  NamedTensors buffers = detail::named_buffers(layers);
  std::erase_if(buffers, [](const auto& buffer) { return !buffer.first.ends_with(kRouterBias); });
  return buffers;
}

}  // namespace braid
