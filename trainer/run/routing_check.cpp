#include "run/routing_check.h"

#include <braid/models/router.h>

#include "job/balancing.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

namespace braid::train {
namespace {

Hookable& top_k_of(const Layers& layers, const std::string& block) {
  const Layer& layer = *std::ranges::find(layers, block, &Layer::name);
  return dynamic_cast<Hookable&>(*layer.module().named_modules(block)[router_of(block) + ".top_k"]);
}

double relative_error(double ours, double plain) {
  const double error = ours == plain ? 0 : std::abs(ours - plain) / std::abs(plain);
  return std::isnan(error) ? INFINITY : error;
}

}  // namespace

RoutingCheck::RoutingCheck(const Job& job, Group world, const Layers& plain, double tolerance)
    : job_(job), world_(std::move(world)), tolerance_(tolerance), plain_biases_(braid::router_biases(plain)) {
  for (const std::string& name : routed_blocks(job.model)) blocks_.push_back({name});
  if (plain.empty()) return;
  for (Block& block : blocks_) {
    top_k_of(plain, block.name).add_hook([this, &block](const Hookable::Forward& inner, const Tensors& inputs) {
      return Tensors{follow(block, inner, inputs.at(0), inputs.at(1))};
    });
  }
}

void RoutingCheck::watch_job(Range samples) {
  samples_ = samples;
  log_.emplace(/*keeps_choices=*/true);
}

at::Tensor RoutingCheck::rows_of(const at::Tensor& token_mask) const {
  return (token_mask.cpu() - (samples_.start * job_.config.training.seq_len)).clamp_min(0);
}

void RoutingCheck::watch_reference() {
  for (Block& block : blocks_) {
    const int64_t tokens = samples_.length * job_.config.training.seq_len;
    block.choices = at::full({1 + tokens, job_.model.decoder.experts->routing.active}, -1, at::kLong);
    block.strays = 0;
    if (const auto own = log_->routers().find(router_of(block.name)); own != log_->routers().end()) {
      for (size_t pass = 0; pass < own->second.choices.size(); ++pass)
        block.choices.index_put_({rows_of(own->second.token_masks[pass])}, own->second.choices[pass].cpu());
    }
    world_.all_reduce(block.choices, Reduce::Max).wait();
  }
  log_.emplace();
}

// The job's experts get a lead. Each other expert that still wins is set back, which may change the best groups and so
// let further experts win.
at::Tensor RoutingCheck::follow(Block& block, const Hookable::Forward& top_k, const at::Tensor& scores,
                                const at::Tensor& mask) const {
  const auto as_set = [&scores](const at::Tensor& choices) {
    return at::zeros_like(scores, at::kBool).scatter(-1, choices, 1);
  };
  const at::Tensor noted = block.choices.index({rows_of(mask)});
  const at::Tensor is_missing = noted.lt(0).any(-1, /*keepdim=*/true);
  const at::Tensor choices = at::where(is_missing, top_k({scores, mask}).at(0), noted);
  const at::Tensor chosen = as_set(choices);
  const at::Tensor lead = tolerance_ * scores.abs().amax(-1, /*keepdim=*/true);
  at::Tensor rivals = at::zeros_like(chosen);
  const auto others_that_win = [&] {
    return as_set(top_k({scores + (lead * chosen) - (lead * rivals), mask}).at(0)) & ~chosen;
  };
  at::Tensor winners = others_that_win();
  for (; (winners & ~rivals).any().item<bool>(); winners = others_that_win()) rivals |= winners;
  block.strays += ((winners.any(-1) | is_missing.squeeze(-1)) & mask.ne(0)).sum().item<double>();
  return choices;
}

// In steps of the bias, since one wrong step is small beside a bias that has been trained for long.
double RoutingCheck::bias_error(const std::string& router, const NamedTensors& biases) const {
  const std::string name = fmt::format("{}.{}", router, kRouterBias);
  const at::Tensor expected = at::zeros({job_.model.decoder.experts->routing.experts}, at::kFloat);
  if (world_.rank() == 0) expected.copy_(plain_biases_.at(name));
  world_.broadcast(expected, 0).wait();
  const at::Tensor worst = at::full({}, -1, at::kDouble);
  if (biases.contains(name)) worst.copy_((biases.at(name).cpu() - expected).abs().max().nan_to_num(INFINITY));
  world_.all_reduce(worst, Reduce::Max).wait();
  const auto error = worst.item<double>();
  return error < 0 ? INFINITY : error == 0 ? 0 : error / bias_update_rate(job_.config);
}

std::vector<GradientError> RoutingCheck::finish(const Metrics& metrics, const NamedTensors& biases) {
  if (metrics.has_targets()) log_->update_biases(bias_update_rate(job_.config));
  std::vector<GradientError> errors;
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const std::string router = router_of(blocks_[i].name);
    const at::Tensor found = at::zeros({3}, at::kDouble);
    if (world_.rank() == 0) {
      const RoutingLog::Entry& plain = log_->routers().at(router);
      const BlockLoad& load = metrics.routed_blocks.at(i);
      found[0] = blocks_[i].strays / static_cast<double>(metrics.tokens);
      found[1] = (at::tensor(load.counts) - plain.counts()).abs().sum() / plain.counts().sum();
      found[2] = relative_error(load.balance_loss, plain.balance_loss().item<double>());
    }
    world_.broadcast(found, 0).wait();
    for (int64_t row = 0; const char* const what : {"choices", "loads", "balance loss"})
      errors.push_back({fmt::format("{}: {}", router, what), found[row++].item<double>()});
    if (job_.model.decoder.experts->routing.has_bias) errors.push_back({router + ": bias", bias_error(router, biases)});
  }
  log_.reset();
  std::ranges::stable_sort(errors, std::greater(), &GradientError::relative);
  return errors;
}

}  // namespace braid::train
