#pragma once

/// \file
/// Mixed precision, and gradient sums that do not depend on their order.

#include <braid/nn/layer.h>

#include <optional>

namespace braid {

/// The settings of `set_precision`.
struct Precision {
  /// The dtype in which the layers compute, such as `at::kBFloat16`. Their floating-point inputs are cast to it, and
  /// their modules get copies of the weights in it. Each `Parameter::local()` is the master weight, which keeps its own
  /// dtype, and so does its gradient. A weight that `add_lora` has frozen is cast itself, and has no master weight.
  /// Buffers keep their dtype, so batch norm updates its running statistics in float32.
  std::optional<at::ScalarType> compute_dtype;

  /// If positive, gradients have the same bits in any order of summation. Set it to at least the uses of a parameter in
  /// a forward pass, times the microbatches of a step, times the ranks. The gradients are doubles until
  /// `round_exact_gradients`, and data parallelism must reduce them with `Reduce::Sum`.
  int64_t exact_terms = 0;

  /// Whether all settings are equal.
  bool operator==(const Precision&) const = default;
};

/// Mixed precision and exact sums, in one process or under any data parallelism. Give the optimiser the `local_tensors`
/// of the parameters, and call the modules through their layers. A hook on a module's weight, or `autograd::grad` with
/// that weight, sees the gradient in the compute dtype, before it is added to the master weight's gradient.
///
/// Call `set_precision` after `recompute` and `to_device`, and before data parallelism. It builds no deferred layer.
void set_precision(const Layers& layers, const Precision& precision);

/// Ends a step of layers that have `exact_terms`, by rounding each gradient to its parameter's dtype. Returns the
/// `gradient_norm`, which is also summed in a way that does not depend on the order. The call is collective over
/// `world`.
double round_exact_gradients(const Parameters& parameters, const Group& world);

}  // namespace braid
