#include "models/block.h"

#include <braid/nn/recompute.h>

#include "models/cost_terms.h"
#include "models/latent_attention.h"
#include "models/mlp.h"
#include "models/self_attention.h"

#include <ATen/ATen.h>

namespace braid::detail::decoder {
namespace {

bool normalises_inputs(const DecoderConfig& config) { return config.family.norm_place != Family::NormPlace::Output; }
bool normalises_outputs(const DecoderConfig& config) { return config.family.norm_place != Family::NormPlace::Input; }

std::shared_ptr<Branch> make_attention(const DecoderConfig& config, int64_t index,
                                       const std::shared_ptr<ops::RopeTable>& rope) {
  if (config.latent_attention) return std::make_shared<LatentSelfAttention>(config, index, rope);
  return std::make_shared<SelfAttention>(config, index, rope);
}

/// The cost of the norms around attention, or of those around the MLP.
LayerCost norms_cost(const DecoderConfig& config, const CostSettings& settings) {
  const LayerCost input = Norm::input_cost(config, settings, normalises_inputs(config));
  if (!normalises_outputs(config)) return input;
  return input + Norm::cost(config, static_cast<double>(config.dim), stream_share(config, settings));
}

}  // namespace

Block::Block(const DecoderConfig& config, int64_t index, BlockPart part, const std::shared_ptr<ops::RopeTable>& rope)
    : residual_multiplier_(config.residual_multiplier) {
  const Family::Names& names = config.family.names;
  if (part != BlockPart::Mlp) {
    add_half(config, names.attention_norm, names.attention, make_attention(config, index, rope),
             names.attention_output_norm);
  }
  if (part != BlockPart::Attention)
    add_half(config, names.mlp_norm, "mlp", std::make_shared<Mlp>(config, index), names.mlp_output_norm);
}

void Block::add_half(const DecoderConfig& config, std::string_view input_norm, std::string_view name,
                     std::shared_ptr<Branch> branch, std::string_view output_norm) {
  const auto make_norm = [&] { return std::make_shared<Norm>(config, config.dim); };
  Half& half = halves_.emplace_back();
  half.input_norm =
      register_module(std::string(input_norm), normalises_inputs(config) ? make_norm() : std::make_shared<Norm>());
  half.branch = register_module(std::string(name), std::move(branch));
  if (normalises_outputs(config)) half.output_norm = register_module(std::string(output_norm), make_norm());
}

at::Tensor Block::forward(const at::Tensor& x, const SideInputs& side) const {
  // A GPU's product would copy the stream before it adds to it, so there the next norm adds, with less traffic. A block
  // that a pipeline has cut in two then rounds differently from a whole one, which a reproducible run cannot allow.
  const bool next_norm_adds = !x.is_cpu() && !at::globalContext().deterministicAlgorithms();
  at::Tensor stream = x;
  at::Tensor update;  // A branch's output that the next norm will add to the stream.
  for (const Half& half : halves_) {
    const auto [sum, input] =
        half.input_norm->add_and_normalise(stream, std::exchange(update, {}), residual_multiplier_);
    stream = sum;
    if (half.output_norm) {
      const at::Tensor output = half.branch->forward(input, {}, side);
      stream = half.output_norm->normalise_and_add(stream, output, residual_multiplier_);
    } else if (next_norm_adds && &half != &halves_.back()) {
      update = half.branch->forward(input, {}, side);
    } else if (residual_multiplier_ == 1) {
      stream = half.branch->forward(input, stream, side);
    } else {
      stream = stream.add(half.branch->forward(input, {}, side), residual_multiplier_);
    }
  }
  return stream;
}

LayerCost Block::cost(const DecoderConfig& config, int64_t index, BlockPart part, const CostSettings& settings) {
  LayerCost cost;
  if (part != BlockPart::Mlp) {
    const auto attention_cost = config.latent_attention ? LatentSelfAttention::cost : SelfAttention::cost;
    cost = norms_cost(config, settings) + attention_cost(config, index, settings);
    // Recomputation starts from the block's input.
    for (const Recompute mode : {Recompute::Selective, Recompute::Full})
      cost.kept[static_cast<size_t>(mode)] += stream_share(config, settings);
  }
  if (part != BlockPart::Attention) cost = cost + norms_cost(config, settings) + Mlp::cost(config, settings);
  return cost;
}

}  // namespace braid::detail::decoder
