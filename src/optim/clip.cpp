#include <braid/error.h>
#include <braid/ops/adamw.h>
#include <braid/optim/clip.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

namespace braid {

namespace {

void check_holds_all_shards(const Parameters& parameters, const Group& world) {
  std::vector<Group> checked;
  for (const Parameter& parameter : parameters) {
    for (const Placement& on : parameter.placements()) {
      if (!on.sharded || std::ranges::count(checked, on.group) > 0) continue;
      checked.push_back(on.group);
      for (int rank = 0; rank < on.group.size(); ++rank) {
        if (world.includes(on.group, rank)) continue;
        throw UsageError(
            "'{}' is sharded over group '{}', of which the norm's group '{}' lacks rank {}; pass the group of all "
            "ranks",
            parameter.name(), on.group.name(), world.name(), rank);
      }
    }
  }
}

}  // namespace

at::Tensor squared_gradient_norm(const Parameters& parameters, const Group& world) {
  check_holds_all_shards(parameters, world);
  Tensors gradients;
  for (const Parameter& parameter : parameters) {
    const at::Tensor& gradient = parameter.local().grad();
    if (!gradient.defined() || !parameter.is_primary(world)) continue;
    gradients.push_back(gradient.is_sparse() ? gradient.coalesce().values() : gradient);
  }
  at::Tensor squares = ops::sum_of_squares(gradients, world.device());
  world.all_reduce(squares).wait();
  return squares;
}

double gradient_norm(const Parameters& parameters, const Group& world) {
  return std::sqrt(squared_gradient_norm(parameters, world).item<double>());
}

double clip_factor(double norm, double max_norm) {
  constexpr double kGuard = 1e-6;  // As PyTorch adds, so that runs can be compared.
  if (std::isnan(max_norm) || max_norm <= 0) throw UsageError("max_norm must be above 0, but is {}", max_norm);
  return std::min(max_norm / (norm + kGuard), 1.0);
}

double clip_gradient_norm(const Parameters& parameters, double max_norm, const Group& world) {
  const double norm = gradient_norm(parameters, world);
  const double factor = clip_factor(norm, max_norm);
  if (factor == 1) return norm;
  for (const Parameter& parameter : parameters) {
    if (parameter.local().grad().defined()) parameter.local().grad().mul_(factor);
  }
  return norm;
}

}  // namespace braid
