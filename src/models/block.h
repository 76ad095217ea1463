#pragma once

#include <braid/models/attention.h>
#include <braid/models/decoder.h>

#include "models/norm.h"

#include <memory>
#include <string>

namespace braid::detail::decoder {

/// The part of a transformer block that a module holds and runs. A pipeline may cut a block between its two halves.
enum class BlockPart : uint8_t { Whole, Attention, Mlp };

/// Returns the name of the layer that is that part of block `index`.
std::string block_name(const DecoderConfig& config, int64_t index, BlockPart part = BlockPart::Whole);

class SelfAttention;
class Mlp;

/// `x + attention(norm(x))`, and then the same with the MLP.
class Block : public torch::nn::Module {
 public:
  /// `rope` is null for a family without RoPE.
  Block(const DecoderConfig& config, int64_t index, BlockPart part, const std::shared_ptr<ops::RopeTable>& rope);

  /// Only dropout needs `sample_keys`.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& sample_keys = {}) const;

  static LayerCost cost(BlockPart part, const DecoderConfig& config, const CostSettings& settings);

 private:
  std::shared_ptr<Norm> attention_norm_;
  std::shared_ptr<SelfAttention> attention_;
  std::shared_ptr<Norm> mlp_norm_;
  std::shared_ptr<Mlp> mlp_;
};

}  // namespace braid::detail::decoder
