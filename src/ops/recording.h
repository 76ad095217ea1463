#pragma once

// Puts an operator's autograd formula into the graph, as one node.

#include "autograd/gradient_sink.h"
#include "torch_internals/autograd.h"
#include "torch_internals/modes.h"

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace braid::ops::detail {

using Gradients = std::vector<at::Tensor>;

/// A recipe computes a tensor again, where that is cheaper than keeping the tensor until backward.
using Recipe = std::function<at::Tensor()>;

/// The recipe that applies `compute` to `input`. The recipe throws if `input` has been changed in place since.
Recipe recipe_from(const at::Tensor& input, std::function<at::Tensor(const at::Tensor&)> compute);

/// The autograd node of an operator.
class Backward : public braid::detail::Node {
 public:
  /// Computes each input's gradient from the output's. A gradient may be undefined unless the node `needs` it.
  using Formula = std::function<Gradients(Backward& node, const at::Tensor& grad)>;
  /// The same for several outputs, of whose gradients at least one is defined.
  using FormulaOfSeveral = std::function<Gradients(Backward& node, const Gradients& grads)>;
  using Adder = braid::detail::GradientSink::Adder;

  Backward(const char* name, braid::detail::Edges inputs, at::TensorList saved, FormulaOfSeveral formula);

  /// Whether this run of the engine wants the gradient of an input. A split backward asks for some in each pass.
  bool needs(size_t input) const { return task_should_compute_output(input); }

  /// `needs` for a weight. If a split backward will come for that weight later, the node follows its `input_recipe`
  /// now: until then, the input takes less room than what it is made from.
  bool wants_weight_gradient(size_t input);

  /// Returns a saved tensor. Ask for a weight only if the formula needs its values: a sharded weight gives up its
  /// memory between the passes of a split backward.
  at::Tensor saved(size_t index) const { return saved_[index].unpack(); }

  /// The gradient to return for the weight that is input number `input`. Where nothing could tell the difference,
  /// `add` works on the weight's `.grad` itself and the result is a sparse zero, so that autograd's own accumulation
  /// has nothing to do but still runs its hooks. For the working copy of a master weight, `add` works on the
  /// master's float32 gradient, and the result is undefined.
  at::Tensor weight_gradient(size_t input, at::IntArrayRef shape, at::ScalarType dtype, Adder add) const;

  /// How to compute `tensor` again, if it is the unchanged output of a node that has a recipe.
  static Recipe recipe_for(const at::Tensor& tensor);

  /// The recipe of the node's first output, which a later operator may keep instead of saving that output.
  Recipe output_recipe;
  /// The recipe of an input that the node has not saved.
  Recipe input_recipe;

  std::string name() const override { return name_; }
  void release_variables() override;

 private:
  Gradients apply(Gradients&& grads) override;

  const char* name_;
  std::vector<braid::detail::SavedTensor> saved_;
  FormulaOfSeveral formula_;
};

/// Spans an operator's forward pass, during which autograd records nothing else and autocast is off.
class Recording {
 public:
  /// Some of `inputs` may be undefined.
  Recording(const char* name, at::TensorList inputs);

  /// Returns `output`, whose memory must be new, with its history. `saved` may hold the output.
  at::Tensor finish(at::Tensor output, std::vector<at::Tensor> saved, Backward::Formula formula);

  /// `finish` for several outputs. An output may also be a `detach` of an input.
  std::vector<at::Tensor> finish_several(std::vector<at::Tensor> outputs, std::vector<at::Tensor> saved,
                                         Backward::FormulaOfSeveral formula);

  /// Whether the operator will have a backward.
  bool records() const { return !inputs_.empty(); }

  /// `finish` moves these recipes to the node's members of the same names.
  Recipe output_recipe;
  Recipe input_recipe;

 private:
  const char* name_;
  braid::detail::Edges inputs_;  // Empty if no gradient is wanted.
  at::NoGradGuard no_grad_;
  braid::detail::NoAutocastGuard no_autocast_;
};

}  // namespace braid::ops::detail
