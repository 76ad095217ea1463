#include <braid/error.h>
#include <braid/ops/adamw.h>
#include <braid/optim/adamw.h>

#include "optim/offload.h"

#include <ATen/ATen.h>

namespace braid {

AdamW::AdamW(const Parameters& parameters, const AdamWOptions& options)
    : Optimizer(parameters, {"exp_avg", "exp_avg_sq"}), options_(options) {
  const auto is_decay_rate = [](double beta) { return beta >= 0 && beta < 1; };
  if (!is_decay_rate(options.beta1) || !is_decay_rate(options.beta2)) {
    throw UsageError("AdamW's betas must be at least 0 and below 1, but are {} and {}", options.beta1, options.beta2);
  }
  if (options.lr < 0 || options.eps < 0 || options.weight_decay < 0) {
    throw UsageError("AdamW's lr, eps and weight_decay must be 0 or more, but are {}, {} and {}", options.lr,
                     options.eps, options.weight_decay);
  }
}

std::vector<double*> AdamW::numeric_options(const Parameter& parameter) {
  return {&options_.lr, decays(parameter) ? &options_.weight_decay : nullptr, &options_.eps, &options_.beta1,
          &options_.beta2};
}

void AdamW::update(std::span<const Slot* const> slots, double gradient_scale) {
  std::vector<ops::AdamWUpdate> in_place;
  std::vector<ops::AdamWUpdate> offloaded;
  for (const Slot* slot : slots) {
    const at::Tensor& box = slot->parameter.local();
    const ops::AdamWStep step{.lr = options_.lr,
                              .beta1 = options_.beta1,
                              .beta2 = options_.beta2,
                              .eps = options_.eps,
                              .weight_decay = decays(slot->parameter) ? options_.weight_decay : 0,
                              .step = slot->steps,
                              .grad_scale = gradient_scale};
    (state_device(slot->parameter) == box.device() ? in_place : offloaded)
        .push_back({box, box.grad().to_dense(), slot->state.at("exp_avg"), slot->state.at("exp_avg_sq"), step});
  }
  ops::adamw(in_place);
  detail::adamw_on_host(offloaded);
}

}  // namespace braid
