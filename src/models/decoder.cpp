// Puts the decoder's modules together as layers, and lists those layers' costs.

#include <braid/models/decoder.h>

#include "autograd/forward_context.h"
#include "models/block.h"
#include "models/embeddings.h"
#include "models/head.h"
#include "models/initialization.h"
#include "models/routed_mlp.h"
#include "ops/sequence_split.h"

#include <map>
#include <memory>

namespace braid {
namespace detail::decoder {
namespace {

bool learns_positions(const DecoderConfig& config) { return config.family.positions == Family::Positions::Learned; }

/// Under context parallelism, the targets of this rank's tokens.
at::Tensor own_targets(const at::Tensor& targets) {
  const SequenceSplit* const split = forward_modes().sequence_split.get();
  return split != nullptr && targets.defined() ? split->own(targets, 1) : targets;
}

LayerCost final_norm_cost(const DecoderConfig& config, const CostSettings& settings) {
  return Norm::input_cost(config, settings);
}

/// Returns the FLOPs of a token's forward and backward pass. Beside a matrix product, elementwise work does not count.
double training_flops(const LayerCost& cost) {
  return cost.product_flops > 0 ? 3 * (cost.product_flops + cost.attention_flops) : cost.elementwise_flops;
}

/// A named input of the batch, and where a module finds it.
struct NamedInput {
  const char* name;
  at::Tensor SideInputs::* member;
};

/// Declares the named inputs of a layer whose function is `with_side_inputs`. Only the samples' keys are required.
Layer reading(const std::vector<NamedInput>& named, Layer layer) {
  for (const auto& [name, member] : named)
    member == &SideInputs::sample_keys ? layer.read(name) : layer.read_optional(name);
  return layer;
}

/// A layer's function that calls `forward` with the hidden states, and with those of the `named` inputs that follow.
Layer::Forward with_side_inputs(std::vector<NamedInput> named,
                                std::function<Tensors(const at::Tensor&, const SideInputs&)> forward) {
  return [named = std::move(named), forward = std::move(forward)](const Tensors& inputs) {
    if (inputs.empty() || inputs.size() > 1 + named.size()) {
      throw UsageError("a decoder's layer takes the hidden states and at most {} named inputs, but got {} tensors",
                       named.size(), inputs.size());
    }
    SideInputs side;
    for (size_t i = 1; i < inputs.size(); ++i) side.*named[i - 1].member = inputs[i];
    return forward(inputs[0], side);
  };
}

/// Makes the layers of one model. The layers share the builder, and with it the RoPE tables and a tied weight.
class LayerBuilder : public std::enable_shared_from_this<LayerBuilder> {
 public:
  explicit LayerBuilder(const DecoderConfig& config)
      : config_(config.resolved()), settings_{.seq_len = config.seq_len} {
    if (learns_positions(config_)) return;
    rope_ = config_.rope().make_table(config_.rotary_dim());
    sliding_rope_ = config_.sliding_rope ? config_.sliding_rope->make_table(config_.rotary_dim()) : rope_;
  }

  Layers layers(DecoderOutput output) {
    const Family::Names& names = config_.family.names;
    Layers layers = {deferred(names.embedding, TokenEmbedding::cost(config_, settings_), [this] {
      return std::make_shared<TokenEmbedding>(config_, vocabulary_weight(embedding_init(config_)));
    })};
    if (learns_positions(config_)) layers.push_back(positions());
    for (int64_t i = 0; i < config_.layers; ++i) {
      layers.push_back(
          block(i, BlockPart::Whole).set_parts({block(i, BlockPart::Attention), block(i, BlockPart::Mlp)}));
    }
    layers.push_back(deferred(names.final_norm, final_norm_cost(config_, settings_),
                              [this] { return std::make_shared<Norm>(config_, config_.dim); }));
    layers.push_back(head(output));
    return layers;
  }

 private:
  /// `build` may refer to this builder, which the layer keeps alive until it is built.
  Layer deferred(std::string_view name, const LayerCost& cost, std::function<Layer::Body()> build) {
    return Layer::deferred(std::string(name), [self = shared_from_this(), build = std::move(build)] { return build(); })
        .set_cost(training_flops(cost));
  }

  /// The named inputs of a layer, which has a router or not.
  std::vector<NamedInput> named_inputs(bool routes) const {
    std::vector<NamedInput> inputs;
    if (config_.has_dropout()) inputs.push_back({kSampleKeys, &SideInputs::sample_keys});
    inputs.push_back({kPositions, &SideInputs::positions});
    if (routes) inputs.insert(inputs.end(), {{kTokenMask, &SideInputs::token_mask}, {kTargets, &SideInputs::targets}});
    return inputs;
  }

  Layer positions() {
    const std::vector<NamedInput> named = named_inputs(/*routes=*/false);
    const auto build = [this, named] {
      const auto module = std::make_shared<PositionEmbedding>(config_);
      return Layer::Body(module, with_side_inputs(named, [module](const at::Tensor& x, const SideInputs& side) {
                           return Tensors{module->forward(x, side.sample_keys, side.positions)};
                         }));
    };
    return reading(named, deferred(config_.family.names.positions, PositionEmbedding::cost(config_, settings_), build));
  }

  Layer block(int64_t index, BlockPart part) {
    std::shared_ptr<ops::RopeTable> rope;
    if (config_.rope_blocks[index]) rope = config_.sliding_blocks[index] ? sliding_rope_ : rope_;
    const std::vector<NamedInput> named = named_inputs(part != BlockPart::Attention && config_.is_routed(index));
    const auto build = [this, index, part, rope, named] {
      const auto module = std::make_shared<Block>(config_, index, part, rope);
      return Layer::Body(module, with_side_inputs(named, std::bind_front(&Block::forward, module)));
    };
    const LayerCost cost = Block::cost(config_, index, part, settings_);
    Layer layer = reading(named, deferred(block_name(config_, index, part), cost, build));
    return adds_balance_loss(config_, index, part) ? layer.add_loss() : layer;
  }

  Layer head(DecoderOutput output) {
    const bool ends_in_loss = output == DecoderOutput::Loss;
    Layer layer = deferred("lm_head", Head::cost(config_, settings_), [this, ends_in_loss] {
      const auto module = std::make_shared<Head>(config_, vocabulary_weight(head_init(config_)));
      return Layer::Body(module, [module, ends_in_loss](const Tensors& inputs) {
        if (inputs.size() != (ends_in_loss ? 2 : 1)) {
          throw UsageError("layer 'lm_head' takes the hidden states{}, but got {} tensors",
                           ends_in_loss ? " and the targets" : "", inputs.size());
        }
        return Tensors{ends_in_loss ? module->loss(inputs[0], own_targets(inputs[1])) : module->logits(inputs[0])};
      });
    });
    return ends_in_loss ? layer.read(kTargets).add_loss() : layer;
  }

  /// Returns a weight for the embedding or the head. If the head is tied, both get the same one.
  Parameter vocabulary_weight(const Init& init) {
    if (tied_weight_) return *tied_weight_;
    Parameter weight({config_.vocab_size, config_.dim}, init);
    if (config_.tied_head) {
      weight.set_name(fmt::format("{}.weight", config_.family.names.embedding));
      tied_weight_ = weight;
    }
    return weight;
  }

  DecoderConfig config_;
  CostSettings settings_;
  std::shared_ptr<ops::RopeTable> rope_;
  std::shared_ptr<ops::RopeTable> sliding_rope_;
  std::optional<Parameter> tied_weight_;
};

std::vector<LayerKind> layer_kinds(const DecoderConfig& config) {
  const Family::Names& names = config.family.names;
  std::vector<LayerKind> kinds;
  const auto add_single = [&](std::string_view name, const auto& cost) {
    kinds.push_back({.layers = {std::string(name)}, .cost = std::bind_front(cost, config)});
  };
  add_single(names.embedding, &TokenEmbedding::cost);
  if (learns_positions(config)) add_single(names.positions, &PositionEmbedding::cost);
  for (const BlockPart part : {BlockPart::Attention, BlockPart::Mlp}) {
    std::map<int64_t, size_t> kind_by_variant;
    for (int64_t i = 0; i < config.layers; ++i) {
      const int64_t variant = part == BlockPart::Attention ? config.window_of(i) : int64_t{config.is_routed(i)};
      const auto [kind, is_new] = kind_by_variant.emplace(variant, kinds.size());
      if (is_new) kinds.push_back({.in_block = true, .cost = std::bind_front(&Block::cost, config, i, part)});
      kinds[kind->second].layers.push_back(block_name(config, i, part));
    }
  }
  add_single(names.final_norm, &final_norm_cost);
  add_single("lm_head", &Head::cost);
  return kinds;
}

}  // namespace
}  // namespace detail::decoder

Layers decoder_layers(const DecoderConfig& config, DecoderOutput output) {
  return std::make_shared<detail::decoder::LayerBuilder>(config)->layers(output);
}

std::vector<LayerKind> decoder_costs(const DecoderConfig& config) {
  return detail::decoder::layer_kinds(config.resolved());
}

}  // namespace braid
