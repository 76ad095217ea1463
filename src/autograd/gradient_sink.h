#pragma once

#include "torch_internals/autograd.h"
#include "torch_internals/tensor.h"

#include <functional>

namespace braid::detail {

/// A node on the way to a weight's leaf, which takes the gradient into a float32 sum that autograd does not know of.
/// The node before it may add to that sum inside its matrix product, and pass no gradient on. The sink runs all the
/// same.
class GradientSink : public Node {
 public:
  /// Adds a gradient to the contiguous `total`, and returns `total`. If `total` is undefined, returns the gradient
  /// itself, in `dtype`.
  using Adder = c10::function_ref<at::Tensor(const at::Tensor& total, at::ScalarType dtype)>;

  // Like a leaf's own node, a sink runs as soon as it can, so that the gradient is freed.
  explicit GradientSink(const Edge& leaf) : Node(UINT64_MAX, {leaf}) {}

  /// Whether `try_add` may be called in the running backward.
  virtual bool adds_in_place() const = 0;

  /// Calls `add` with the sum, unless that sum has a form that `add` does not take. Returns whether it has.
  virtual bool try_add(Adder add) = 0;
};

/// The sink that the edge leads to, if there is one that `adds_in_place`.
inline GradientSink* in_place_sink(const Edge& edge) {
  auto* const sink = dynamic_cast<GradientSink*>(edge.function.get());
  return sink != nullptr && sink->adds_in_place() ? sink : nullptr;
}

/// A leaf's listener that may have memory set aside for the leaf's gradient, as `DataParallel` has in its buckets.
struct GradientKeeper : GradientListener {
  /// Returns that memory, zeroed, for a first gradient to be added to. The result is undefined if there is none.
  at::Tensor first_total() const { return zeroed_room ? zeroed_room() : at::Tensor(); }

  std::function<at::Tensor()> zeroed_room;
};

}  // namespace braid::detail
