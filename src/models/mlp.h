#pragma once

#include "models/branch.h"

namespace braid::detail::decoder {

class Mlp : public Branch {
 public:
  Mlp(const DecoderConfig& config, int64_t block, int64_t ffn_dim, double dropout);

  static LayerCost cost(const DecoderConfig& config, int64_t ffn_dim, const CostSettings& settings);

 private:
  at::Tensor hidden(const at::Tensor& x, const SideInputs& side) const override;

  Family::Activation activation_;
  Linear* gate_ = nullptr;
  Linear* up_;
};

}  // namespace braid::detail::decoder
