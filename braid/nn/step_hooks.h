#pragma once

namespace braid::detail {

/// What one run of backward computes. Zero-bubble schedules run `Inputs` first and `Weights` later.
enum class Pass { Full, Inputs, Weights };

/// How a schedule tells data parallelism what happens to a layer, so that neither knows the other. The schedule
/// states facts; what to gather or reduce at each is the listener's policy. Layers may share a listener, which then
/// hears each event once for each stage. Events come in the order of the layers, and in reverse around backward.
class StepHooks {
 public:
  StepHooks() = default;
  StepHooks(const StepHooks&) = delete;
  StepHooks& operator=(const StepHooks&) = delete;
  virtual ~StepHooks() = default;

  /// From here to `end_step` a schedule is in charge: the end of an autograd run is not the end of the step.
  virtual void begin_step() = 0;
  /// UNSHARD: the stage is about to compute. A schedule may repeat it, and compute after `reshard` without it.
  virtual void unshard() = 0;
  /// RESHARD: the stage rests for a while, or is done.
  virtual void reshard() = 0;
  /// Around one microbatch's backward. `last` marks the pass that completes the stage's gradients for this step.
  /// A `Weights` pass starts inside the graph: nodes that were attached to a layer's outputs need not run in it.
  virtual void begin_backward(Pass pass, bool last) = 0;
  virtual void end_backward(Pass pass, bool last) = 0;
  /// REDUCE_GRAD: starts whatever reduction is still due. Not called in evaluation.
  virtual void reduce_gradients() = 0;
  /// Waits for all that is pending. After it, each `Parameter::local().grad()` is reduced over the data axes.
  virtual void end_step() = 0;
};

}  // namespace braid::detail
