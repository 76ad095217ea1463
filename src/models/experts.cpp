#include <braid/context_parallel/context_parallel.h>
#include <braid/error.h>
#include <braid/models/experts.h>
#include <braid/ops/experts.h>
#include <braid/ops/ops.h>

#include "autograd/forward_context.h"
#include "autograd/tape.h"
#include "models/cost_terms.h"
#include "nn/parameter_state.h"

#include <ATen/ATen.h>
#include <ATen/ceil_div.h>
#include <c10/util/ScopeExit.h>

namespace braid {

ExpertsImpl::ExpertsImpl(const Settings& settings) : activation_(settings.activation) {
  const auto& [experts, dim, ffn_dim, activation, gate_init, up_init, down_init] = settings;
  if (experts < 1 || dim < 1 || ffn_dim < 1) {
    throw UsageError("the experts' number, dim and ffn_dim must be at least 1, but are {}, {} and {}", experts, dim,
                     ffn_dim);
  }
  if (activation == Family::Activation::GeluTanh)
    throw UsageError("experts are gated MLPs, so their activation must be SwiGlu or GeGlu, but is GeluTanh");
  gate_proj = register_parameter("gate_proj", Parameter({experts, ffn_dim, dim}, gate_init).tensor());
  up_proj = register_parameter("up_proj", Parameter({experts, ffn_dim, dim}, up_init).tensor());
  down_proj = register_parameter("down_proj", Parameter({experts, dim, ffn_dim}, down_init).tensor());
}

at::Tensor ExpertsImpl::forward(const at::Tensor& rows, const at::Tensor& counts, const at::Tensor& keys) const {
  // To the adapters' dropout, each row is a sample of its own.
  const auto restore = c10::make_scope_exit(
      [outer = detail::forward_modes().sample_keys] { detail::forward_modes().sample_keys = outer; });
  if (keys.defined()) detail::forward_modes().sample_keys = keys;
  const at::Tensor sizes = ops::counts_for_products(rows, counts);
  const at::Tensor gate_up = ops::grouped_linear(rows, {gate_proj, up_proj}, sizes);
  const at::Tensor hidden = activation_ == Family::Activation::SwiGlu ? ops::swiglu(gate_up) : ops::geglu(gate_up);
  return ops::grouped_linear(hidden, down_proj, sizes);
}

at::Tensor ExpertsImpl::row_keys(const at::Tensor& places) const {
  const auto drops = [](const at::Tensor& weight) {
    const detail::Adapter* const adapter = detail::adapter_of(weight);
    return adapter != nullptr && adapter->dropout && adapter->dropout->active();
  };
  const at::Tensor& samples = detail::forward_modes().sample_keys;
  if (!samples.defined() || !(drops(gate_proj) || drops(up_proj) || drops(down_proj))) return {};
  if (places.dim() != 2 || (samples.numel() > 0 && places.size(0) % samples.numel() != 0)) {
    throw UsageError("row_keys needs places [tokens, active] for the tokens of {} samples, but they have shape {}",
                     samples.numel(), places.sizes().vec());
  }
  const int64_t length = places.size(0) / std::max<int64_t>(samples.numel(), 1);
  const at::Tensor positions = sequence_positions(length, places.device());
  // The samples' keys are random 64-bit numbers, so these sums all differ.
  const at::Tensor keys = samples.to(places.options()).view({-1, 1, 1}) + (positions.unsqueeze(1) * places.size(1)) +
                          at::arange(places.size(1), places.options());
  // The places of -1 all go to one row more.
  const int64_t rows = places.numel();
  return places.new_zeros({rows + 1})
      .scatter_(0, places.flatten().remainder(rows + 1), keys.flatten())
      .slice(0, 0, rows);
}

at::Tensor Experts::forward(const at::Tensor& rows, const at::Tensor& counts, const at::Tensor& keys) {
  if (!has_hooks()) return ExpertsImpl::forward(rows, counts, keys);
  const auto inner = [this](const Tensors& x) {
    return Tensors{ExpertsImpl::forward(x.at(0), x.at(1), x.size() > 2 ? x[2] : at::Tensor())};
  };
  return through_hooks(inner, keys.defined() ? Tensors{rows, counts, keys} : Tensors{rows, counts}).at(0);
}

LayerCost ExpertsImpl::cost(const Settings& settings, int64_t active, const CostSettings& run) {
  const auto rows = static_cast<double>(active);
  const auto dim = static_cast<double>(settings.dim);
  const double hidden = detail::decoder::rank_share(settings.ffn_dim, run);
  const double parameters = 3 * dim * hidden * static_cast<double>(at::ceil_div(settings.experts, run.ep));
  // The CPU computes the activation's output again, and sorts the rows again unless they have come from other ranks.
  const double inputs = (run.on_gpu || run.ep > 1 ? dim : 0) + (run.on_gpu ? hidden : 0);
  const bool tapes_up = ops::detail::is_worth_taping(settings.dim, static_cast<int64_t>(2 * hidden));
  const bool tapes_down = ops::detail::is_worth_taping(static_cast<int64_t>(hidden), settings.dim);
  const double product = 2 * rows * dim * hidden;
  return {.parameters = parameters,
          .expert_parameters = parameters,
          .product_flops = 3 * product,
          .kept = {rows * (inputs + (2 * hidden)), rows * ((tapes_up ? 2 * hidden : 0) + (tapes_down ? dim : 0)), 0},
          .temporary = rows * 4 * hidden,
          .written = rows * ((3 * hidden) + dim),
          .recomputed_flops = (tapes_up ? 0 : 2 * product) + (tapes_down ? 0 : product)};
}

}  // namespace braid
