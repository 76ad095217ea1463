#pragma once

#include <braid/comm/types.h>

#include <functional>
#include <memory>
#include <string>

namespace braid::detail {

/// A function whose activations are computed again in backward.
struct RecomputedFunction {
  std::string name;
  std::function<Tensors(Tensors)> forward;
  std::function<Tensors()> buffers;  ///< The tensors, other than parameters, that `forward` may read and change.
  bool keeps_products = false;       ///< Whether the results of matrix products and attention are kept.
  std::string_view kept_operators;   ///< If not empty, only operators whose names contain this keep results.
};

/// Calls the function, and puts a single node in the graph in place of all that the function has recorded.
Tensors call_recomputed(const std::shared_ptr<const RecomputedFunction>& function, Tensors inputs);

}  // namespace braid::detail
