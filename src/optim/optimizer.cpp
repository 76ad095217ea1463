#include <braid/error.h>
#include <braid/optim/optimizer.h>

#include <ATen/ATen.h>

#include <utility>

namespace braid {

Optimizer::Optimizer(const Parameters& parameters, const std::vector<std::string>& state_names) {
  for (const Parameter& parameter : parameters) {
    Slot& slot = slots_.emplace_back(Slot{parameter});
    for (const std::string& name : state_names) slot.state.try_emplace(name);
  }
}

std::vector<Optimizer::Slot*> Optimizer::slots_with_gradients() {
  std::vector<Slot*> due;
  for (Slot& slot : slots_) {
    if (slot.parameter.local().grad().defined()) due.push_back(&slot);
  }
  return due;
}

void Optimizer::step(double gradient_scale) {
  prepare_step(gradient_scale);
  finish_step();
}

void Optimizer::prepare_step(double gradient_scale) {
  const at::NoGradGuard no_grad;
  const std::vector<Slot*> due = slots_with_gradients();
  for (Slot* slot : due) {
    const at::Tensor& box = slot->parameter.local();
    const at::Device device = state_device(slot->parameter);
    for (auto& [name, tensor] : slot->state) {
      if (slot->steps == 0) tensor = at::zeros_like(box, box.options().device(device));
      if (tensor.device() != device) tensor = tensor.to(device);
    }
  }
  prepare(due, gradient_scale);
  prepared_scale_ = gradient_scale;
}

void Optimizer::finish_step() {
  if (!prepared_scale_) throw UsageError("finish_step needs a prepare_step before it");
  const at::NoGradGuard no_grad;
  const std::vector<Slot*> due = slots_with_gradients();
  for (Slot* slot : due) ++slot->steps;
  update(due, *std::exchange(prepared_scale_, std::nullopt));
}

void Optimizer::zero_grad() {
  for (const Slot& slot : slots_) slot.parameter.local().mutable_grad().reset();
}

}  // namespace braid
