#pragma once

#include <braid/models/decoder.h>
#include <braid/nn/dropout.h>

#include "models/projection.h"

#include <string>

namespace braid::detail::decoder {

/// The part of a transformer block that a module holds and runs. A pipeline may cut a block between its two halves.
enum class BlockPart : uint8_t { Whole, Attention, Mlp };

/// Returns the name of the layer that is that part of block `index`.
std::string block_name(const DecoderConfig& config, int64_t index, BlockPart part = BlockPart::Whole);

/// The named inputs that a block reads. Each may be undefined.
struct SideInputs {
  at::Tensor positions;    ///< Those of packed records.
  at::Tensor sample_keys;  ///< Only dropout and jitter need them.
  at::Tensor token_mask;   ///< Only a router reads this and the targets.
  at::Tensor targets;
};

/// What attention and the MLP share: each reads the residual stream, and ends in a projection back to its width.
class Branch : public torch::nn::Module {
 public:
  /// Returns the branch's output after dropout, plus `residual` if that is defined.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& residual, const SideInputs& side) const;

 protected:
  /// Returns the input of the last projection.
  virtual at::Tensor hidden(const at::Tensor& x, const SideInputs& side) const = 0;

  Linear* add_linear(std::string_view name, int64_t in, int64_t out, const Init& init, bool has_bias);
  void set_output(Linear* projection, double dropout, std::string_view dropout_stream);

  /// The cost of the projections from the residual stream to `width` features on this rank, without their memory.
  static LayerCost input_cost(const DecoderConfig& config, double width, bool has_bias);
  /// The cost of the output projection from `width` features on this rank, without that of keeping its input.
  static LayerCost output_cost(const DecoderConfig& config, const CostSettings& settings, double width, bool has_bias);

 private:
  Linear* output_ = nullptr;
  Dropout dropout_ = nullptr;
};

}  // namespace braid::detail::decoder
