#pragma once

// The decoder's linear modules, and `project`, the one function that runs them.

#include <braid/nn/hooked.h>
#include <braid/nn/parameter.h>

#include <c10/util/ArrayRef.h>

namespace braid::detail::decoder {

/// A module that holds a weight, and perhaps a bias that starts at zero. Neither has a value at first.
struct Weighted : torch::nn::Module {
  explicit Weighted(const Parameter& parameter, bool has_bias = false);

  at::Tensor weight;
  at::Tensor bias;
};

struct LinearImpl : Weighted {
  using Weighted::Weighted;
  LinearImpl(int64_t in, int64_t out, const Init& init, bool has_bias);

  at::Tensor forward(const at::Tensor& x) const;

  /// Whether the model's output is the same with any bias. `project` then leaves the bias out, because its gradient
  /// would be only rounding noise, which AdamW would scale up to full steps. A module with a hook keeps its bias.
  bool bias_has_no_effect = false;
};

struct Linear : HookedImpl<LinearImpl> {
  using HookedImpl<LinearImpl>::HookedImpl;

  /// Whether the output is the product with `weight` and no more: the module has neither a hook nor a LoRA adapter.
  bool is_plain() const;
};

/// Returns the outputs of `projections` for `x`, side by side in the last dimension, plus `residual` if that is
/// defined. A projection that has a hook runs through its hooks. If none has one, all run as one fused operator,
/// which also applies their LoRA adapters.
at::Tensor project(const at::Tensor& x, c10::ArrayRef<Linear*> projections, const at::Tensor& residual = {});

}  // namespace braid::detail::decoder
