#pragma once

#include <braid/models/attention.h>

#include "models/branch.h"
#include "models/norm.h"

#include <memory>
#include <string>

namespace braid::detail::decoder {

class SelfAttention : public Branch {
 public:
  /// `rope` is null for a block without RoPE.
  SelfAttention(const DecoderConfig& config, int64_t block, const std::shared_ptr<ops::RopeTable>& rope);

  static LayerCost cost(const DecoderConfig& config, int64_t block, const CostSettings& settings);

  /// What one rank's `core_attention` has of each token: its query heads, and the elements of each tensor.
  struct CoreSizes {
    double heads, queries, keys, values, outputs;
  };
  /// The cost of `core_attention`, which includes writing and keeping its inputs.
  static LayerCost core_cost(const DecoderConfig& config, int64_t block, const CostSettings& settings,
                             const CoreSizes& sizes);

 private:
  at::Tensor hidden(const at::Tensor& x, const SideInputs& side) const override;

  std::string family_name_;
  Family::QkNorm qk_norm_;
  int64_t head_dim_;
  double qkv_limit_;
  Linear* query_;
  Linear* key_;
  Linear* value_;
  std::shared_ptr<Norm> query_norm_;
  std::shared_ptr<Norm> key_norm_;
  std::shared_ptr<CoreAttention> core_;
};

}  // namespace braid::detail::decoder
