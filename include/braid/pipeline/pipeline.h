#pragma once

#include <braid/comm/group.h>
#include <braid/pipeline/batch.h>
#include <braid/pipeline/split.h>
#include <braid/schedule/schedule.h>

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

namespace braid {

struct StepOptions {
  /// What the loss function returns, which decides how microbatches add up to the loss of the batch.
  enum class Loss {
    /// A mean over the samples, or LibTorch's mean cross-entropy over the valid targets, or a sum of such terms. Each
    /// becomes the whole batch's mean. A step throws if it cannot tell what the function divides by.
    Mean,
    Sum,         ///< The microbatches' losses are added.
    SampleMean,  ///< Whatever the function computes is weighted by the microbatch's share of the samples.
  };

  Loss loss = Loss::Mean;
  double loss_scale = 1;      ///< Multiplies the loss, and so this step's gradients but not those already there.
  BatchSplit split;           ///< For a whole batch.
  bool keep_outputs = false;  ///< Whether to return the model's outputs.
  std::vector<Merge> merge;   ///< For `keep_outputs`.
};

struct StepResult {
  at::Tensor loss;  ///< Of the batch, scaled, as a double; on every rank. Undefined if there is no loss function.
  Tensors losses;   ///< Of each microbatch, as the loss function gave them; on the rank of the last stage.
  Tensors outputs;  ///< Merged; on the rank of the last stage, with `keep_outputs`.
};

/// Runs a model's stages over the ranks of a group, by a schedule. With one stage on a group of one, that is gradient
/// accumulation. Every rank of the group makes the same calls in the same order.
class Pipeline {
 public:
  using Loss = std::function<at::Tensor(const Tensors& outputs, const Tensors& targets)>;

  /// The schedule says which rank runs which stage. It is compiled and checked here; no layer is built.
  Pipeline(Stages stages, const schedule::Schedule& schedule, Group group, Loss loss = nullptr);
  /// With the built-in schedule of that name.
  Pipeline(const Stages& stages, std::string_view schedule, int microbatches, const Group& group, Loss loss = nullptr);

  /// The layers that this rank runs, in the model's order. Apply other kinds of parallelism to these.
  const Layers& layers() const;
  Parameters parameters() const { return braid::parameters(layers()); }

  /// Runs forward and backward, and adds to the parameters' gradients, reduced over every axis that they lie on.
  StepResult step(const Batch& batch, const StepOptions& options = {});
  /// Runs forward only, without gradients. It does not change the modules' training mode.
  StepResult evaluate(const Batch& batch, const StepOptions& options = {});

  /// The same for data that is already cut, into as many microbatches as the schedule has. They may differ in shape.
  StepResult step_microbatches(const std::vector<Batch>& microbatches, const StepOptions& options = {});
  StepResult evaluate_microbatches(const std::vector<Batch>& microbatches, const StepOptions& options = {});

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace braid
