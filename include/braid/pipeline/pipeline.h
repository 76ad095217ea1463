#pragma once

/// \file
/// Pipeline parallelism, and gradient accumulation as its one-stage case.

#include <braid/comm/group.h>
#include <braid/pipeline/batch.h>
#include <braid/pipeline/split.h>
#include <braid/schedule/schedule.h>

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

namespace braid {

/// The settings of one call of `Pipeline::step` or `Pipeline::evaluate`.
struct StepOptions {
  /// What the loss function returns, which decides how the microbatches' losses add up to the loss of the batch.
  enum class Loss {
    /// The function returns a mean over the samples, LibTorch's mean cross-entropy over the valid targets, or a sum of
    /// such terms. Each term becomes the whole batch's mean. A step throws if it cannot tell what a term divides by.
    Mean,
    Sum,         ///< The function returns a sum, and the microbatches' losses are added.
    SampleMean,  ///< Whatever the function returns is weighted by the microbatch's share of the samples.
  };

  Loss loss = Loss::Mean;     ///< What kind of value the loss function returns.
  double loss_scale = 1;      ///< Multiplies the loss, and so this step's gradients but not those of earlier steps.
  BatchSplit split;           ///< How `step` and `evaluate` cut their batch into microbatches.
  bool keep_outputs = false;  ///< Whether the step returns the model's outputs.
  std::vector<Merge> merge;   ///< How the microbatches' outputs are merged, with `keep_outputs`.
  /// A promise that this step has the shapes and the graph of the pipeline's first step with this option, as with DDP's
  /// `static_graph`. The hosts then tell each other no shapes, and so can run ahead of their GPUs. A rank that finds a
  /// difference throws. All ranks of the job set the option alike.
  bool static_graph = false;
};

/// What one step or evaluation of a `Pipeline` returns.
struct StepResult {
  /// The loss of the batch, times `loss_scale`, as a double on every rank. It is undefined if the model has no loss.
  at::Tensor loss;
  /// Each microbatch's loss, on the rank of the last stage. With `Loss::Mean`, a cross-entropy in it is divided by the
  /// microbatch's share of the whole batch's valid targets.
  Tensors losses;
  /// The model's outputs for the whole batch, on the rank of the last stage, if `keep_outputs` is set.
  Tensors outputs;
};

/// Runs a model's stages over the ranks of a group, by a schedule. A pipeline of one stage on a group of one rank is
/// gradient accumulation. Every rank of the group makes the same calls in the same order.
///
/// From the first step on, a rank has only the weights of its own stages, and reading any other throws. `gather_model`
/// collects the whole model. Several pipelines on one group may run the same layers, at once or one after another.
class Pipeline {
 public:
  /// Returns a microbatch's loss, as a scalar, from the last layer's outputs and that microbatch's `Batch::targets`.
  using Loss = std::function<at::Tensor(const Tensors& outputs, const Tensors& targets)>;

  /// The schedule says which rank runs which stage. The constructor compiles and checks the schedule, and builds no
  /// layer. Training needs a `loss` function, or a layer that adds to the loss.
  Pipeline(Stages stages, const schedule::Schedule& schedule, Group group, Loss loss = nullptr);

  /// A pipeline with the built-in schedule of that name.
  Pipeline(const Stages& stages, std::string_view schedule, int microbatches, const Group& group, Loss loss = nullptr);

  /// The layers that this rank runs, in the model's order. Apply recomputation and data parallelism to these layers.
  const Layers& layers() const;
  /// The parameters of this rank's `layers`, for its optimiser. The call builds those layers.
  Parameters parameters() const { return braid::parameters(layers()); }

  /// Runs forward and backward, and adds to the parameters' gradients, which it reduces over all of their axes.
  StepResult step(const Batch& batch, const StepOptions& options = {});

  /// Runs forward only, without gradients. The call does not change the modules' training mode.
  StepResult evaluate(const Batch& batch, const StepOptions& options = {});

  /// `step` for data that is cut already, into as many microbatches as the schedule has. The microbatches may differ in
  /// shape.
  StepResult step_microbatches(const std::vector<Batch>& microbatches, const StepOptions& options = {});
  /// `evaluate` for data that is cut already, as `step_microbatches` takes it.
  StepResult evaluate_microbatches(const std::vector<Batch>& microbatches, const StepOptions& options = {});

 private:
  struct State;
  State& state() const;

  std::shared_ptr<State> state_;
};

}  // namespace braid
