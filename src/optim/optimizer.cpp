#include <braid/optim/optimizer.h>

#include <ATen/ATen.h>

namespace braid {

Optimizer::Optimizer(const Parameters& parameters, const std::vector<std::string>& state_names) {
  for (const Parameter& parameter : parameters) {
    Slot& slot = slots_.emplace_back(Slot{parameter});
    for (const std::string& name : state_names) slot.state.try_emplace(name);
  }
}

void Optimizer::step(double gradient_scale) {
  const at::NoGradGuard no_grad;
  std::vector<const Slot*> due;
  for (Slot& slot : slots_) {
    const at::Tensor& box = slot.parameter.local();
    if (!box.grad().defined()) continue;
    const at::Device device = state_device(slot.parameter);
    for (auto& [name, tensor] : slot.state)
      tensor = slot.steps == 0 ? at::zeros_like(box, box.options().device(device)) : tensor.to(device);
    ++slot.steps;
    due.push_back(&slot);
  }
  update(due, gradient_scale);
}

void Optimizer::zero_grad() {
  for (const Slot& slot : slots_) slot.parameter.local().mutable_grad().reset();
}

}  // namespace braid
