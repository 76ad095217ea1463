#include "models/block.h"

#include <braid/nn/recompute.h>

#include "models/cost_terms.h"
#include "models/mlp.h"
#include "models/self_attention.h"

#include <ATen/ATen.h>

namespace braid::detail::decoder {
namespace {

bool normalises_inputs(const DecoderConfig& config) { return config.family.norm_place != Family::NormPlace::Output; }
bool normalises_outputs(const DecoderConfig& config) { return config.family.norm_place != Family::NormPlace::Input; }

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
    add_half(config, names.attention_norm, names.attention, std::make_shared<SelfAttention>(config, index, rope),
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

at::Tensor Block::forward(const at::Tensor& x, const at::Tensor& sample_keys) const {
  at::Tensor stream = x;
  for (const auto& [input_norm, branch, output_norm] : halves_) {
    const at::Tensor input = input_norm->forward(stream);
    if (!output_norm && residual_multiplier_ == 1) {
      stream = branch->forward(input, stream, sample_keys);  // The branch's last product adds the stream.
      continue;
    }
    const at::Tensor output = branch->forward(input, {}, sample_keys);
    stream = stream.add(output_norm ? output_norm->forward(output) : output, residual_multiplier_);
  }
  return stream;
}

LayerCost Block::cost(const DecoderConfig& config, int64_t index, BlockPart part, const CostSettings& settings) {
  LayerCost cost;
  if (part != BlockPart::Mlp) {
    cost = norms_cost(config, settings) + SelfAttention::cost(config, index, settings);
    // Recomputation starts from the block's input.
    for (const Recompute mode : {Recompute::Selective, Recompute::Full})
      cost.kept[static_cast<size_t>(mode)] += stream_share(config, settings);
  }
  if (part != BlockPart::Attention) cost = cost + norms_cost(config, settings) + Mlp::cost(config, settings);
  return cost;
}

}  // namespace braid::detail::decoder
