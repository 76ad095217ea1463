#include "run/bad_steps.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

namespace braid::train {

std::string BadSteps::judge(const Metrics& metrics) const {
  if (!config_.training.skip_bad_steps || !metrics.has_targets()) return "";
  const auto is_finite = [](double norm) { return std::isfinite(norm); };
  if (!metrics.is_finite()) {
    const auto in_a_row = std::ranges::find_if(norms_.rbegin(), norms_.rend(), is_finite) - norms_.rbegin();
    return in_a_row < kMostNotFinite ? "the loss or the gradient is not finite" : "";
  }
  std::vector<double> usual;
  std::ranges::copy_if(norms_, std::back_inserter(usual), is_finite);
  if (config_.training.spike_factor == 0 || usual.size() < kLeastSteps) return "";
  std::ranges::sort(usual);
  const double median = usual[usual.size() / 2];
  if (median == 0 || metrics.grad_norm <= config_.training.spike_factor * median) return "";
  return fmt::format("the gradient's norm is {:.3g} times the median of the last {} steps", metrics.grad_norm / median,
                     usual.size());
}

void BadSteps::record(const Metrics& metrics) {
  if (!metrics.has_targets()) return;
  norms_.push_back(metrics.is_finite() ? metrics.grad_norm : NAN);
  if (norms_.size() > kWindow) norms_.pop_front();
}

void BadSteps::add_to(State& state) {
  const auto get = [this] { return at::tensor(std::vector(norms_.begin(), norms_.end())); };
  const auto set = [this](const at::Tensor& saved) {
    norms_.assign(saved.const_data_ptr<double>(), saved.const_data_ptr<double>() + saved.numel());
  };
  state.add("trainer.grad_norms", {.get = get, .set = set, .optional = true});
}

}  // namespace braid::train
