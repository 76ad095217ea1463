#pragma once

// Inside a tensor-parallel model, the gradient of a replicated tensor is *partial*: the true one is the sum over the
// ranks. Every operator is then differentiated by its own rule, whatever mix of sharded and replicated tensors it
// takes, and a replicated parameter gets its right gradient from one sum at the end of the step, wherever it is used.
// The collectives of a block are as many as if replicated tensors had whole gradients: a sum in forward has one in
// backward, and the input of a column-wise product needs none.

#include <braid/nn/layer.h>

#include "autograd/backward_end.h"

#include <memory>

namespace braid::detail {

/// The edge of such a model, where gradients change between partial and whole.
class Region : public StepHooks, public std::enable_shared_from_this<Region> {
 public:
  explicit Region(Group group) : group_(std::move(group)) {}

  /// Whether this thread is running a layer of some region.
  static bool inside();

  /// Takes in a layer that is built. The `first` one's inputs are replicated, and so are the `last` one's outputs,
  /// unless `sharded_output` says otherwise of the first of them.
  void enclose(const Layer& layer, bool first, bool last, bool sharded_output);

  // A schedule sums the partial gradients itself, once a step.
  void begin_step() override { scheduled_ = true; }
  void end_step() override { scheduled_ = false; }

 private:
  void leave(Tensors& outputs, bool sharded_output);
  void check_replicated(const at::Tensor& output, size_t index) const;
  void backward_enters();
  void backward_ends();

  Group group_;
  Parameters parameters_;
  bool scheduled_ = false;
  bool outputs_checked_ = false;
  bool summing_ = false;
  BackwardEnd end_{[this](bool /*intact*/) { backward_ends(); }};
};

}  // namespace braid::detail
