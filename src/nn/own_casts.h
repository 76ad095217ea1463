#pragma once

#include <braid/nn/layer.h>

namespace braid::detail {

/// A layer's function that gets its inputs in their own dtypes under a compute dtype too, because they are not all
/// activations. The function casts those that are to `forward_modes().compute_dtype`.
struct WithOwnCasts {
  Tensors operator()(Tensors inputs) const { return forward(std::move(inputs)); }

  Layer::Forward forward;
};

}  // namespace braid::detail
