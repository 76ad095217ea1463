#include <braid/error.h>
#include <braid/ops/adamw.h>
#include <braid/optim/clip.h>

#include "optim/world_check.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

namespace braid {

at::Tensor squared_gradient_norm(const Parameters& parameters, const Group& world) {
  detail::check_world_holds(parameters, world, /*replicas_too=*/false);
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
