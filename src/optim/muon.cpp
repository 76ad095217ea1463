#include <braid/comm/control.h>
#include <braid/error.h>
#include <braid/optim/muon.h>

#include "optim/matrix_exchange.h"
#include "optim/newton_schulz.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

namespace braid {

namespace {

constexpr const char* kMomentum = "momentum_buffer";

void check_arguments(const Parameters& parameters, const MuonOptions& options) {
  if (!(options.momentum >= 0 && options.momentum < 1))
    throw UsageError("Muon's momentum must be at least 0 and below 1, but is {}", options.momentum);
  if (!(options.lr >= 0 && options.eps >= 0 && options.weight_decay >= 0 && options.ns_steps >= 0)) {
    throw UsageError("Muon's lr, eps, weight_decay and ns_steps must be 0 or more, but are {}, {}, {} and {}",
                     options.lr, options.eps, options.weight_decay, options.ns_steps);
  }
  for (const Parameter& parameter : parameters) {
    if (parameter.shape().size() == 2 || parameter.shape().size() == 3) continue;
    throw UsageError("Muon takes matrices and stacks of matrices, but '{}' has shape {}; give that parameter to AdamW",
                     parameter.name(), parameter.shape().vec());
  }
}

// `at::lerp` fuses its product and its sum in some elements only, so its bits would depend on where a box begins.
at::Tensor unfused_lerp(const at::Tensor& start, const at::Tensor& end, double weight) {
  return (end - start).mul_(weight).add_(start);
}

at::Tensor scaled_gradient(const Parameter& parameter, double scale) {
  const at::Tensor gradient = parameter.local().grad().to_dense();
  return scale == 1 ? gradient : gradient * scale;
}

double lr_factor(const Parameter& parameter, AdjustLr rule) {
  const at::IntArrayRef shape = parameter.shape();
  const auto rows = static_cast<double>(shape[shape.size() - 2]);
  const auto columns = static_cast<double>(shape.back());
  return rule == AdjustLr::Original ? std::sqrt(std::max(1.0, rows / columns))
                                    : 0.2 * std::sqrt(std::max(rows, columns));
}

}  // namespace

Muon::Muon(const Parameters& parameters, const Group& world, const MuonOptions& options)
    : Optimizer(parameters, {kMomentum}), options_(options) {
  run_on_all_ranks(world, [&] { check_arguments(parameters, options); });
  exchange_ = std::make_shared<detail::MatrixExchange>(parameters, world, detail::newton_schulz_cost);
}

std::vector<double*> Muon::numeric_options(const Parameter& /*parameter*/) {
  return {&options_.lr, &options_.weight_decay, &options_.eps, &options_.momentum};
}

// The momentum must stay as it is until `update`, which computes the new one a second time.
void Muon::prepare(std::span<const Slot* const> slots, double gradient_scale) {
  directions_.clear();
  for (const Slot& slot : this->slots()) {
    const at::Tensor& box = slot.parameter.local();
    directions_.push_back(at::zeros(box.sizes(), box.options().dtype(at::kBFloat16)));
  }
  for (const Slot* slot : slots) {
    const at::Tensor gradient = scaled_gradient(slot->parameter, gradient_scale);
    const at::Tensor momentum = unfused_lerp(slot->state.at(kMomentum), gradient, 1 - options_.momentum);
    directions_[slot - this->slots().data()].copy_(
        options_.nesterov ? unfused_lerp(momentum, gradient, 1 - options_.momentum) : momentum);
  }
  exchange_->apply(directions_, [this](const at::Tensor& matrix) { return detail::newton_schulz(matrix, options_); });
}

void Muon::update(std::span<const Slot* const> slots, double gradient_scale) {
  const Tensors directions = std::exchange(directions_, {});
  for (const Slot* slot : slots) {
    const at::Tensor& box = slot->parameter.local();
    const at::Tensor& momentum = slot->state.at(kMomentum);
    momentum.copy_(unfused_lerp(momentum, scaled_gradient(slot->parameter, gradient_scale), 1 - options_.momentum));
    const at::Tensor direction = directions[slot - this->slots().data()].to(at::kFloat);
    box.mul_(1 - (options_.lr * options_.weight_decay));
    box.sub_(direction.mul_(options_.lr * lr_factor(slot->parameter, options_.adjust_lr)));
  }
}

}  // namespace braid
