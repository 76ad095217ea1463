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

 protected:
  bool is_rms_norm() const { return weight_.defined() && kind_ != Family::Norm::LayerNorm; }
  double weight_offset() const { return kind_ == Family::Norm::OffsetRmsNorm ? 1 : 0; }
  double eps() const { return eps_; }
  const at::Tensor& weight() const { return weight_; }

 private:
  Family::Norm kind_ = Family::Norm::RmsNorm;
  double eps_ = 0;
  at::Tensor weight_;
  at::Tensor bias_;
};

/// The norm with its hooks. Without hooks, an RMSNorm and the residual stream's addition beside it are one operator.
class Norm : public HookedImpl<NormImpl> {
 public:
  using HookedImpl::HookedImpl;

  /// Returns `sum = stream + scale * update`, and `forward(sum)`. The update may be undefined.
  std::tuple<at::Tensor, at::Tensor> add_and_normalise(const at::Tensor& stream, const at::Tensor& update,
                                                       double scale);

  /// Returns `stream + scale * forward(update)`.
  at::Tensor normalise_and_add(const at::Tensor& stream, const at::Tensor& update, double scale);
};

}  // namespace braid::detail::decoder
