#pragma once

#include <braid/models/decoder.h>

#include "models/projection.h"

namespace braid::detail::decoder {

/// The family's norm over the residual stream.
class NormImpl : public Weighted {
 public:
  explicit NormImpl(const DecoderConfig& config);

  at::Tensor forward(const at::Tensor& x) const;

  /// The cost includes keeping the norm's output for the projection that follows it.
  static LayerCost cost(const DecoderConfig& config, const CostSettings& settings);

 private:
  Family::Norm kind_;
  double eps_;
};
using Norm = HookedImpl<NormImpl>;

}  // namespace braid::detail::decoder
