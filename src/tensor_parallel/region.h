#pragma once

// Inside a tensor-parallel model, the gradient of a replicated tensor is *partial*: the true one is the sum over the
// ranks. Every operator is then differentiated by its own rule, whatever mix of sharded and replicated tensors it
// takes, and a replicated parameter gets its right gradient from one sum at the end of the step, wherever it is used.
// The collectives of a block are as many as if replicated tensors had whole gradients: a sum in forward has one in
// backward, and the input of a column-wise product needs none.

#include <braid/nn/layer.h>

#include "autograd/backward_end.h"
#include "nn/step_hooks.h"

#include <memory>

namespace braid::detail {

/// Which of a layer's tensors cross the edge of its tensor-parallel model. All such tensors are replicated, except the
/// model's first output if the plan leaves that sharded.
struct LayerEdge {
  bool first = false;  ///< All of the layer's inputs come from outside.
  bool last = false;   ///< All of the layer's outputs go outside.
  bool adds_loss = false;
  bool sharded_output = false;
  std::vector<bool> named_inputs;  ///< For each value that the layer reads, whether it is an input of the batch.

  bool enters(size_t input, size_t inputs) const {
    const size_t passed = inputs - std::min(inputs, named_inputs.size());
    return first || (input >= passed && named_inputs[input - passed]);
  }
  bool leaves(size_t output, size_t outputs) const { return last || (adds_loss && output + 1 == outputs); }
};

/// The edge of such a model, where gradients change between partial and whole.
class Region : public StepHooks, public std::enable_shared_from_this<Region> {
 public:
  explicit Region(Group group) : group_(std::move(group)) {}

  /// Takes in a layer that is built.
  void enclose(Layer& layer, const LayerEdge& edge);

  /// For the layers inside a traced model, whose terms of the loss are summed before they leave it. That sum keeps its
  /// whole gradient if the last layer's term is a sharded loss, so each earlier term must leave by itself.
  void enclose_added_losses(const Layers& layers) const;

  // A schedule sums the partial gradients itself, once a step.
  void begin_step() override { scheduled_ = true; }
  void end_step() override { scheduled_ = false; }

 private:
  void leave(Tensors& outputs, const LayerEdge& edge, bool check);
  void check_replicated(const at::Tensor& output, size_t index) const;
  void backward_enters();
  void backward_ends();

  Group group_;
  Parameters parameters_;
  bool scheduled_ = false;
  bool summing_ = false;
  BackwardEnd end_{[this](bool /*intact*/) { backward_ends(); }};
};

}  // namespace braid::detail
