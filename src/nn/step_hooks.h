#pragma once

#include <braid/comm/types.h>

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
  virtual void begin_step() {}
  /// UNSHARD: the stage is about to compute. A schedule may repeat it, and compute after `reshard` without it.
  virtual void unshard() {}
  /// RESHARD: the stage rests for a while, or is done.
  virtual void reshard() {}
  /// Around one microbatch's backward. `last` marks the pass that completes the stage's gradients for this step.
  /// A `Weights` pass starts inside the graph: nodes that were attached to a layer's outputs need not run in it.
  virtual void begin_backward(Pass /*pass*/, bool /*last*/) {}
  virtual void end_backward(Pass /*pass*/, bool /*last*/) {}
  /// REDUCE_GRAD: starts whatever reduction is still due. Not called in evaluation.
  virtual void reduce_gradients() {}
  /// Waits for all that is pending. After it, each `Parameter::local().grad()` is reduced over the data axes.
  virtual void end_step() {}

  /// Around the layer's function with all of its transformations. These two are also called outside a schedule.
  virtual void begin_forward(const Tensors& /*inputs*/) {}
  virtual void end_forward(const Tensors& /*outputs*/) {}
};

}  // namespace braid::detail
