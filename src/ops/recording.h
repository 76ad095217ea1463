#pragma once

// How a fused operator enters autograd's graph. Not part of the public interface.

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <functional>
#include <string>
#include <vector>

namespace braid::ops::detail {

using Gradients = std::vector<at::Tensor>;

/// Computes a tensor again, at less cost than keeping it has.
using Recipe = std::function<at::Tensor()>;

/// The autograd node of a fused operator.
class Backward : public torch::autograd::Node {
 public:
  /// From the output's gradient to one for each input, which is undefined unless the node `needs` it.
  using Formula = std::function<Gradients(Backward& node, const at::Tensor& grad)>;
  /// Adds a gradient to the contiguous `total`. If that is `blank` it holds nothing yet, and must be overwritten.
  using Adder = std::function<void(const at::Tensor& total, bool blank)>;

  Backward(const char* name, torch::autograd::edge_list inputs, at::TensorList saved, Formula formula);

  /// Whether this run of the engine wants the gradient of an input. A split backward asks for some in each pass.
  bool needs(size_t input) const { return task_should_compute_output(input); }

  /// Ask only for what is needed: between the passes of a split backward, a sharded weight gives up its memory.
  at::Tensor saved(size_t index) const { return saved_[index].unpack(); }

  /// The gradient to return for the weight that is input number `input`. Where nothing could tell the difference,
  /// `add` works on the weight's `.grad` itself and the result is a sparse zero, so that autograd's own accumulation
  /// has nothing to do but still runs its hooks.
  at::Tensor weight_gradient(size_t input, at::IntArrayRef shape, at::ScalarType dtype, const Adder& add) const;

  /// How to compute `tensor` again, if it is the unchanged output of a node that has a recipe.
  static Recipe recipe_for(const at::Tensor& tensor);

  /// For the output, if a later operator may use this in place of saving it.
  Recipe output_recipe;
  /// For an input that the node has not saved.
  Recipe input_recipe;

  std::string name() const override { return name_; }
  void release_variables() override;

 private:
  Gradients apply(Gradients&& grads) override;

  const char* name_;
  std::vector<torch::autograd::SavedVariable> saved_;
  Formula formula_;
};

/// Spans a fused operator's forward pass, during which autograd records nothing else.
class Recording {
 public:
  /// Some of `inputs` may be undefined.
  Recording(const char* name, at::TensorList inputs);

  /// Returns `output`, which must be new and not a view, with its history. `saved` may hold the output.
  at::Tensor finish(at::Tensor output, std::vector<at::Tensor> saved, Backward::Formula formula);

  /// Whether the operator will have a backward.
  bool records() const { return !inputs_.empty(); }

  /// For the node's members of these names.
  Recipe output_recipe;
  Recipe input_recipe;

 private:
  const char* name_;
  torch::autograd::edge_list inputs_;  // Empty if no gradient is wanted.
  at::NoGradGuard no_grad_;
};

}  // namespace braid::ops::detail
