#pragma once

#include <braid/models/decoder.h>
#include <braid/nn/hooked.h>

namespace braid::detail::decoder {

/// The family's norm over the last dimension.
class NormImpl : public torch::nn::Module {
 public:
  /// A module without parameters, which returns its input. It stands where a family has no norm before a projection,
  /// since sequence parallelism gathers the residual stream there.
  NormImpl() = default;
  NormImpl(const DecoderConfig& config, int64_t width);

  at::Tensor forward(const at::Tensor& x) const;

  /// The cost of a norm with `width` weights, of whose input a rank holds `elements` for each token.
  static LayerCost cost(const DecoderConfig& config, double width, double elements);

  /// The cost of the way from the residual stream to a projection, which keeps its input: with a norm, or without.
  static LayerCost input_cost(const DecoderConfig& config, const CostSettings& settings, bool has_norm = true);

 private:
  Family::Norm kind_ = Family::Norm::RmsNorm;
  double eps_ = 0;
  at::Tensor weight_;
  at::Tensor bias_;
};
using Norm = HookedImpl<NormImpl>;

}  // namespace braid::detail::decoder
