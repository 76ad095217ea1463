#include "models/routed_mlp.h"

#include <braid/error.h>
#include <braid/nn/recompute.h>
#include <braid/ops/experts.h>

#include "models/cost_terms.h"
#include "models/initialization.h"

#include <ATen/ATen.h>

namespace braid::detail::decoder {
namespace {

ExpertsImpl::Settings experts_settings(const DecoderConfig& config, int64_t block) {
  return {.experts = config.experts->routing.experts,
          .dim = config.dim,
          .ffn_dim = config.experts->ffn_dim,
          .activation = config.family.activation,
          .gate_init = kUsualInit,
          .up_init = mlp_up_init(config, block),
          .down_init = residual_init(config, block)};
}

/// The model's coefficient is that of the mean over its routed blocks, as in transformers.
Routing routing_of_one_block(const ExpertsConfig& experts) {
  Routing routing = experts.routing;
  routing.balance_loss /= static_cast<double>(std::ranges::count(experts.routed_blocks, true));
  return routing;
}

/// Every tensor-parallel rank runs the whole router.
LayerCost router_cost(const DecoderConfig& config, const CostSettings& settings) {
  const Routing& routing = config.experts->routing;
  const auto dim = static_cast<double>(config.dim);
  const auto experts = static_cast<double>(routing.experts);
  const double float32 = 4 / static_cast<double>(settings.element_bytes);
  const double widened = settings.element_bytes < 4 ? float32 * dim : 0;
  const double jitter = routing.jitter > 0 ? 2 * dim : 0;
  const double scores = float32 * experts * (routing.scores == Routing::Scores::Softmax ? 1 : 3);
  // Each choice has three int64 indices, and its weight before and after it is divided by the token's sum.
  const double choices = float32 * ((8 * static_cast<double>(routing.active)) + 1);
  return {.parameters = experts * dim,
          .product_flops = 2 * experts * dim,
          .kept = {widened + jitter + scores + choices, float32 * experts, 0},
          .temporary = 3 * float32 * experts,
          .written = widened + jitter + (6 * float32 * experts)};
}

}  // namespace

void check_experts(const DecoderConfig& config) {
  const std::string_view name = config.family.name;
  const ExpertsConfig& experts = *config.experts;
  check_routing(experts.routing, name);
  if (experts.ffn_dim < 1)
    throw UsageError("the ffn_dim of {}'s experts must be positive, but is {}", name, experts.ffn_dim);
  if (experts.shared_ffn_dim < 0)
    throw UsageError("{}'s shared_ffn_dim must be 0 or more, but is {}", name, experts.shared_ffn_dim);
  if (!config.family.has_gated_mlp() || config.family.mlp_bias) {
    throw UsageError("experts are gated MLPs without biases, but {}'s MLP has {}; choose another family", name,
                     config.family.mlp_bias ? "biases" : "no gate");
  }
}

bool adds_balance_loss(const DecoderConfig& config, int64_t block, BlockPart part) {
  return part != BlockPart::Attention && config.is_routed(block) && config.experts->routing.balance_loss > 0;
}

RoutedMlp::RoutedMlp(const DecoderConfig& config, int64_t block) {
  const ExpertsConfig& experts = *config.experts;
  const std::string name = block_name(config, block, BlockPart::Mlp);
  gate_ = register_module(
      "gate", std::make_shared<RouterImpl>(config.dim, routing_of_one_block(experts), name + ".gate", kUsualInit));
  experts_ = register_module("experts", std::make_shared<Experts>(experts_settings(config, block)));
  if (experts.shared_ffn_dim > 0) {
    shared_experts_ =
        register_module("shared_experts", std::make_shared<Mlp>(config, block, experts.shared_ffn_dim, /*dropout=*/0));
  }
  dropout_ = register_module("dropout", Dropout(config.residual_dropout, name));
}

Tensors RoutedMlp::forward(const at::Tensor& x, const at::Tensor& residual, const SideInputs& side) const {
  if (!has_hooks() && !dropout_->active()) return mix(x, {side.token_mask, side.targets, side.sample_keys}, residual);
  Tensors outputs =
      through_hooks([this](const Tensors& in) { return mix(in.at(0), {in.at(1), in.at(2), in.at(3)}, {}); },
                    {x, side.token_mask, side.targets, side.sample_keys});
  const at::Tensor output = dropout_->forward(outputs.at(0), side.sample_keys);
  outputs[0] = residual.defined() ? residual + output : output;
  return outputs;
}

Tensors RoutedMlp::mix(const at::Tensor& x, const RouterInputs& inputs, const at::Tensor& residual) const {
  const Routes routes = gate_->forward(x, inputs);
  const ops::SortedTokens sorted = ops::sort_by_expert(routes.tokens, routes.choices, gate_->routing().experts);
  const at::Tensor rows = experts_->forward(sorted.rows, sorted.counts, experts_->row_keys(sorted.places));
  const at::Tensor rest = shared_experts_ ? shared_experts_->forward(x, residual, {}) : residual;
  const at::Tensor output =
      ops::combine_experts(rows, sorted.places, routes.weights, rest.defined() ? rest.flatten(0, 1) : rest).view_as(x);
  return routes.balance_loss.defined() ? Tensors{output, routes.balance_loss} : Tensors{output};
}

LayerCost RoutedMlp::cost(const DecoderConfig& config, const CostSettings& settings) {
  const ExpertsConfig& experts = *config.experts;
  const auto rows = static_cast<double>(experts.routing.active * config.dim);
  // The CPU keeps the unsorted tokens in place of the experts' inputs, unless jitter or a gather has kept them already.
  const bool is_kept = experts.routing.jitter > 0 || (settings.tp > 1 && settings.sequence_parallel);
  const auto unsorted = static_cast<double>(settings.on_gpu || settings.ep > 1 || is_kept ? 0 : config.dim);
  // Sorting writes the experts' inputs. Combining keeps their outputs, for the gradient of the router's weights.
  const LayerCost sorting{
      .kept = {unsorted + rows, 0, 0}, .temporary = 2 * rows, .written = rows, .dispatched = 2 * rows};
  // The routed and the shared experts have one output, and so one dropout and one sum over tensor-parallel ranks.
  LayerCost shared = Mlp::cost(config, experts.shared_ffn_dim, settings);
  if (experts.shared_ffn_dim == 0) shared.kept[static_cast<size_t>(Recompute::Selective)] = 0;
  return router_cost(config, settings) + sorting +
         ExpertsImpl::cost(experts_settings(config, 0), experts.routing.active, settings) + shared;
}

}  // namespace braid::detail::decoder
