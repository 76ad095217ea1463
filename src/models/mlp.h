#pragma once

#include "models/branch.h"

namespace braid::detail::decoder {

class Mlp : public Branch {
 public:
  Mlp(const DecoderConfig& config, int64_t block);

  static LayerCost cost(const DecoderConfig& config, const CostSettings& settings);

 private:
  at::Tensor hidden(const at::Tensor& x, const SideInputs& side) const override;

  Family::Activation activation_;
  Linear* gate_ = nullptr;
  Linear* up_;
};

}  // namespace braid::detail::decoder
