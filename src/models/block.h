#pragma once

#include <braid/models/decoder.h>

#include "models/branch.h"
#include "models/norm.h"

#include <memory>
#include <vector>

namespace braid::detail::decoder {

class RoutedMlp;

/// Adds the output of attention to the residual stream, and then that of the MLP.
class Block : public torch::nn::Module {
 public:
  /// `rope` is null for a block without RoPE.
  Block(const DecoderConfig& config, int64_t index, BlockPart part, const std::shared_ptr<ops::RopeTable>& rope);

  /// Returns the residual stream, and then the balance loss if the block has one.
  Tensors forward(const at::Tensor& x, const SideInputs& side) const;

  static LayerCost cost(const DecoderConfig& config, int64_t index, BlockPart part, const CostSettings& settings);

 private:
  /// Attention or the MLP, between its norms.
  struct Half {
    std::shared_ptr<Norm> input_norm;
    std::shared_ptr<Branch> branch;  ///< Null if `routed` is set.
    std::shared_ptr<RoutedMlp> routed;
    std::shared_ptr<Norm> output_norm;  ///< Null if the family has none.
  };

  void add_half(const DecoderConfig& config, std::string_view input_norm, std::string_view name,
                const std::shared_ptr<torch::nn::Module>& branch, std::string_view output_norm);

  std::vector<Half> halves_;
  double residual_multiplier_;
};

}  // namespace braid::detail::decoder
