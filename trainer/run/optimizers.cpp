#include "run/optimizers.h"

#include "config/lr_schedule.h"

namespace braid::train {
namespace {

AdamWOptions adamw_options(const Config& config, int64_t step) {
  return {.lr = learning_rate(config, step),
          .beta1 = config.optimizer.beta1,
          .beta2 = config.optimizer.beta2,
          .eps = config.optimizer.eps,
          .weight_decay = config.optimizer.weight_decay,
          .decay_vectors = config.optimizer.decay_vectors,
          .offload = config.optimizer.offload};
}

MuonOptions muon_options(const Config& config, int64_t step) {
  return {.lr = learning_rate(config, step),
          .weight_decay = config.optimizer.weight_decay,
          .momentum = config.optimizer.momentum,
          .adjust_lr = AdjustLr::MatchRmsAdamW};
}

/// The trainable parameters that Muon updates, or else all the others.
Parameters parameters_for(bool muon, const Job& job, const Pipeline& pipeline) {
  Parameters chosen = trainable(pipeline.parameters());
  std::erase_if(chosen, [&](const Parameter& parameter) {
    const bool in_block = parameter.name().starts_with(fmt::format("{}.", job.model.decoder.family.names.blocks));
    return muon != (job.config.uses_muon() && in_block && parameter.shape().size() >= 2);
  });
  return chosen;
}

}  // namespace

Optimizers::Optimizers(const Job& job, const Pipeline& pipeline, const Group& world)
    : job_(job), adamw_(parameters_for(/*muon=*/false, job, pipeline), adamw_options(job.config, 1)) {
  if (job.config.uses_muon())
    muon_.emplace(parameters_for(/*muon=*/true, job, pipeline), world, muon_options(job.config, 1));
}

std::vector<Optimizer*> Optimizers::all() {
  return muon_ ? std::vector<Optimizer*>{&adamw_, &*muon_} : std::vector<Optimizer*>{&adamw_};
}

void Optimizers::prepare_step(int64_t step, double gradient_scale) {
  adamw_.options() = adamw_options(job_.config, step);
  if (muon_) muon_->options() = muon_options(job_.config, step);
  for (Optimizer* optimizer : all()) optimizer->prepare_step(gradient_scale);
}

void Optimizers::finish_step() { std::ranges::for_each(all(), &Optimizer::finish_step); }

void Optimizers::zero_grad() { std::ranges::for_each(all(), &Optimizer::zero_grad); }

void Optimizers::add_to(State& state) {
  for (Optimizer* optimizer : all()) state.add(*optimizer);
}

std::vector<const Optimizer::Slot*> Optimizers::slots() {
  std::vector<const Optimizer::Slot*> slots;
  for (Optimizer* optimizer : all()) {
    for (const Optimizer::Slot& slot : optimizer->slots()) slots.push_back(&slot);
  }
  return slots;
}

}  // namespace braid::train
