#include "models/block.h"

#include <braid/nn/recompute.h>

#include "models/cost_terms.h"
#include "models/latent_attention.h"
#include "models/mlp.h"
#include "models/routed_mlp.h"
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

std::shared_ptr<torch::nn::Module> make_mlp(const DecoderConfig& config, int64_t index) {
  if (config.is_routed(index)) return std::make_shared<RoutedMlp>(config, index);
  return std::make_shared<Mlp>(config, index, config.ffn_dim, config.residual_dropout);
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
    add_half(config, names.mlp_norm, "mlp", make_mlp(config, index), names.mlp_output_norm);
}

void Block::add_half(const DecoderConfig& config, std::string_view input_norm, std::string_view name,
                     const std::shared_ptr<torch::nn::Module>& branch, std::string_view output_norm) {
  const auto make_norm = [&] { return std::make_shared<Norm>(config, config.dim); };
  Half& half = halves_.emplace_back();
  half.input_norm =
      register_module(std::string(input_norm), normalises_inputs(config) ? make_norm() : std::make_shared<Norm>());
  register_module(std::string(name), branch);
  half.branch = std::dynamic_pointer_cast<Branch>(branch);
  half.routed = std::dynamic_pointer_cast<RoutedMlp>(branch);
  if (normalises_outputs(config)) half.output_norm = register_module(std::string(output_norm), make_norm());
}

Tensors Block::forward(const at::Tensor& x, const SideInputs& side) const {
  // A GPU's product would copy the stream before it adds to it, so there the next norm adds, with less traffic. A block
  // that a pipeline has cut in two then rounds differently from a whole one, which a reproducible run cannot allow.
  const bool next_norm_adds = !x.is_cpu() && !at::globalContext().deterministicAlgorithms();
  Tensors outputs(1);
  const auto run = [&](const Half& half, const at::Tensor& input, const at::Tensor& residual) {
    if (!half.routed) return half.branch->forward(input, residual, side);
    outputs = half.routed->forward(input, residual, side);
    return outputs[0];
  };
  at::Tensor stream = x;
  at::Tensor update;  // A branch's output that the next norm will add to the stream.
  for (const Half& half : halves_) {
    const auto [sum, input] =
        half.input_norm->add_and_normalise(stream, std::exchange(update, {}), residual_multiplier_);
    stream = sum;
    if (half.output_norm) {
      const at::Tensor output = run(half, input, {});
      stream = half.output_norm->normalise_and_add(stream, output, residual_multiplier_);
    } else if (next_norm_adds && &half != &halves_.back()) {
      update = run(half, input, {});
    } else if (residual_multiplier_ == 1) {
      stream = run(half, input, stream);
    } else {
      stream = stream.add(run(half, input, {}), residual_multiplier_);
    }
  }
  outputs[0] = stream;
  return outputs;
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
  if (part == BlockPart::Attention) return cost;
  return cost + norms_cost(config, settings) +
         (config.is_routed(index) ? RoutedMlp::cost(config, settings) : Mlp::cost(config, config.ffn_dim, settings));
}

}  // namespace braid::detail::decoder
