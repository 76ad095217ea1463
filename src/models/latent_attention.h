#pragma once

#include <braid/models/attention.h>

#include "models/branch.h"
#include "models/norm.h"

#include <memory>
#include <string>

namespace braid::detail::decoder {

/// DeepSeek's multi-head latent attention. The heads that `core_attention` gets begin with their rotary elements, in
/// the order that `ops::rope` pairs them. Queries and keys are reordered alike, which changes no score.
class LatentSelfAttention : public Branch {
 public:
  /// `rope` is null for a block without RoPE.
  LatentSelfAttention(const DecoderConfig& config, int64_t block, const std::shared_ptr<ops::RopeTable>& rope);

  static LayerCost cost(const DecoderConfig& config, int64_t block, const CostSettings& settings);

 private:
  at::Tensor hidden(const at::Tensor& x, const SideInputs& side) const override;
  /// Joins `rotary` [batch, seq, heads or 1, rope_dim] and `rest` [batch, seq, heads, head_dim - rope_dim].
  at::Tensor heads_of(const at::Tensor& rotary, const at::Tensor& rest) const;

  std::string family_name_;
  LatentAttention sizes_;
  int64_t head_dim_;
  Linear* query_in_;             ///< `q_a_proj`, or `q_proj` if the queries have no narrow vector.
  Linear* query_out_ = nullptr;  ///< `q_b_proj`.
  Linear* key_value_in_;
  Linear* key_value_out_;
  std::shared_ptr<Norm> query_norm_;
  std::shared_ptr<Norm> key_value_norm_;
  std::shared_ptr<CoreAttention> core_;
};

/// Throws a UsageError unless the latent attention of `config` suits its other settings. `head_dim` and `kv_heads` must
/// be filled in.
void check_latent_attention(const DecoderConfig& config);

}  // namespace braid::detail::decoder
