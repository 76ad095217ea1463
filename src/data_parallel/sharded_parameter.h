#pragma once

#include <braid/data_parallel/fully_shard.h>

#include "nn/parameter_state.h"

namespace braid::detail {

/// One parameter of a unit: its memory, and its gradient at each stage of reduction. Communicates nothing.
///
/// Each of n ranks keeps ceil(rows / n) rows, padded where they run out. The shards, end to end, are then the whole
/// parameter, so collectives read and write parameters and gradients where they lie.
///
/// A stack of a few experts would be mostly padding. The ranks then divide the rows of each expert, and each expert is
/// a *run*, which collectives treat as a parameter of its own. If such runs need padding, collectives work on copies.
class ShardedParameter {
 public:
  /// Cuts the parameter down to this rank's rows, and records its place.
  ShardedParameter(Parameter parameter, const DataAxes& axes);

  const Parameter& parameter() const { return parameter_; }
  bool trains() const { return state_of(parameter_).trains; }
  /// The factor of a stock optimiser's last update of the shard, which must be the same on every rank.
  float step_size() const { return static_cast<float>(*step_size_); }

  /// The flat whole that the module's tensor is a view of. It has memory from `allocate` to `free`.
  const at::Tensor& whole() const { return whole_; }
  /// Appends the outputs and the inputs of the all-gather, which casts the shards to the whole's dtype.
  void allocate(Tensors& wholes, Tensors& shards);
  /// Completes the whole, once the all-gather has been waited for.
  void finish_gather();
  void free();
  /// Appends the runs of a flat whole or a flat shard to `runs`.
  void append_runs(const at::Tensor& flat, Tensors& runs) const;

  /// The module's tensor has a `grad()` to accumulate into only between these two.
  void begin_backward();
  void end_backward();
  /// Applies a `zero_grad` on the module, if there was one, to the shard.
  void follow_zero_grad();

  /// Flat and padded gradients in the dtype of reduction. The `unsharded` one is this rank's own; the `sharded` one has
  /// been reduce-scattered. Taking one returns zeros if there is none.
  bool has_unsharded() const { return unsharded().defined(); }
  bool has_sharded() const { return sharded_.defined(); }
  at::Tensor take_unsharded();
  at::Tensor take_sharded();
  void add_sharded(const at::Tensor& term);
  /// Moves the sharded gradient into `local().grad()`. `reduce` is what the collectives have done.
  void deliver(Reduce reduce);
  /// Forgets all that has not been delivered.
  void discard();

 private:
  at::Tensor& unsharded() const { return state_of(parameter_).unsharded_gradient; }
  at::TensorOptions reduction_options() const;
  /// `flat`, with each of its runs padded to the length of that many shards.
  at::Tensor padded(const at::Tensor& flat, int64_t shards) const;
  /// The first elements of each run of `flat`, as a tensor that autograd does not know to be a view.
  at::Tensor unpadded(const at::Tensor& flat, at::IntArrayRef shape) const;

  Parameter parameter_;
  int64_t ranks_;
  int64_t runs_ = 1;
  int64_t run_length_ = 0;  // Of a padded shard.
  at::Tensor shard_;
  at::Tensor whole_;         // `shard_` itself, if there is one rank and one dtype.
  at::Tensor padded_whole_;  // What the all-gather fills, if that is not `whole_`.
  // Stands in for the module's tensor and for its gradient while they are away, and throws when it is read.
  at::Tensor placeholder_;
  at::Tensor sharded_;
  std::shared_ptr<const double> step_size_;
};

}  // namespace braid::detail
