#include "models/mlp.h"

#include <braid/ops/ops.h>

#include "autograd/tape.h"
#include "models/cost_terms.h"
#include "models/initialization.h"

namespace braid::detail::decoder {

Mlp::Mlp(const DecoderConfig& config, int64_t block, int64_t ffn_dim, double dropout)
    : activation_(config.family.activation) {
  const Family& family = config.family;
  if (family.has_gated_mlp()) gate_ = add_linear("gate_proj", config.dim, ffn_dim, kUsualInit, family.mlp_bias);
  up_ = add_linear(family.names.mlp_up, config.dim, ffn_dim, mlp_up_init(config, block), family.mlp_bias);
  set_output(add_linear(family.names.mlp_down, ffn_dim, config.dim, residual_init(config, block), family.mlp_bias),
             dropout, block_name(config, block, BlockPart::Mlp));
}

at::Tensor Mlp::hidden(const at::Tensor& x, const SideInputs& /*side*/) const {
  if (gate_ == nullptr) return ops::gelu_tanh(project(x, up_));
  const at::Tensor gate_up = project(x, {gate_, up_});
  return activation_ == Family::Activation::SwiGlu ? ops::swiglu(gate_up) : ops::geglu(gate_up);
}

LayerCost Mlp::cost(const DecoderConfig& config, int64_t ffn_dim, const CostSettings& settings) {
  const bool is_gated = config.family.has_gated_mlp();
  const double hidden = rank_share(ffn_dim, settings);
  const double widened = is_gated ? 2 * hidden : hidden;
  // On the CPU the down projection computes a gated activation's output again. Otherwise it keeps its input.
  const double activated = is_gated && !settings.on_gpu ? 0 : hidden;
  const LayerCost up = input_cost(config, widened, config.family.mlp_bias);
  const bool tapes_up = ops::detail::is_worth_taping(config.dim, static_cast<int64_t>(widened));
  const LayerCost activation{.kept = {widened + activated, tapes_up ? widened : 0, 0},
                             .temporary = widened + (2 * hidden),
                             .written = widened + hidden,
                             .recomputed_flops = tapes_up ? 0 : up.product_flops};
  return up + activation + output_cost(config, settings, hidden, config.family.mlp_bias);
}

}  // namespace braid::detail::decoder
