#pragma once

#include "data_parallel/drift_check.h"
#include "data_parallel/sharded_parameter.h"
#include "torch_internals/autograd.h"

#include <cstdint>
#include <optional>
#include <vector>

namespace braid::detail {

/// Parameters that are gathered by one all-gather and reduced by one reduce-scatter. Two state machines, which every
/// rank steps alike, since no transition depends on what happened inside a layer:
///
///     values:     Sharded --acquire--> Gathering --wait--> Gathered --last release--> Sharded
///     reduction:  Idle --reduce--> Scattering --advance--> AllReducing --advance--> Idle
///
/// A unit has several users when layers share a parameter.
class Unit {
 public:
  /// `name` tags the unit's collectives.
  Unit(const std::string& name, const Parameters& parameters, const DataAxes& axes, const ShardOptions& options);

  /// The parameter that a module's `tensor` is; null if it is not one of this unit's.
  ShardedParameter* find(const at::Tensor& tensor);
  /// Whether any parameter is not frozen.
  bool trains() const;
  /// Whether the unit has no matrix, as a norm has none. Such a unit takes next to no memory, and its layer computes
  /// too briefly to hide another unit's collective.
  bool is_light() const;
  /// Whether the tensor would lose its memory with the gathered parameters.
  bool backs(const at::Tensor& tensor) const;

  void acquire();
  /// Returns when the parameters are whole and as new as their shards.
  void wait();
  void release();

  /// Around a user's backward.
  void begin_backward();
  void end_backward();
  bool in_backward() const { return backward_users_ > 0; }
  /// Applies a `zero_grad` on the module, if there was one, to the shards.
  void follow_zero_grad();

  /// Whether backward has left gradients that have not gone as far as `how` says.
  bool has_reduction_due(Accumulation how) const;
  /// Starts to take them there.
  void reduce(Accumulation how);
  /// Waits for the collective in flight and starts the next. Returns whether there is one.
  bool advance();
  /// Throws a UsageError if a reduction since the last call has shown that the ranks take steps of different sizes.
  void check_step_sizes();
  /// Forgets the gradients that have not reached the shards, after a backward that threw.
  void abandon();

  /// What the user has asked for, if anything.
  std::optional<bool> requires_gradient_sync;
  bool requires_all_reduce = true;
  void set_accumulation(Accumulation accumulation);
  Accumulation accumulation(bool scheduled) const;

  /// The users that have a backward to come in a schedule's step.
  int unfinished_users = 0;
  /// The nodes that end the backward of its users' calls, oldest first, for as long as their graphs live.
  std::vector<Node*> calls;

 private:
  enum class Values : uint8_t { Sharded, Gathering, Gathered };
  enum class Reduction : uint8_t { Idle, Scattering, AllReducing };

  // A collective over the gradients of `members`. The last of its `results` counts the ranks that had each
  // gradient, and then has the mean or the sum of their step sizes.
  struct Exchange {
    std::vector<ShardedParameter*> members;
    Tensors results;
    Future done;
    bool has_all = false;     // Whether this rank had the gradient of every member.
    float step_size = 0;      // What that last number is if all ranks have taken the same step as this one.
    at::Tensor fingerprints;  // Reduced with the gradients, if `drift_` compares the replicas' weights.
  };

  Accumulation on_these_axes(Accumulation how) const;
  void start_gather();
  uint64_t version() const;
  void start_exchange(Reduction kind);
  /// The runs of a flat tensor for each member of the exchange, and then the last of `flats`, which has the counts.
  Tensors runs_of(const Tensors& flats) const;
  at::Tensor fingerprint();
  void finish_exchange();

  std::vector<ShardedParameter> parameters_;
  DataAxes axes_;
  Reduce reduce_;

  Values values_ = Values::Sharded;
  int users_ = 0;
  Future gather_;
  uint64_t gathered_version_ = 0;

  Reduction reduction_ = Reduction::Idle;
  int backward_users_ = 0;
  bool scatter_due_ = false;
  Accumulation target_ = Accumulation::Reduced;  // Of the last reduction. After `Sharded`, an all-reduce is due.
  Exchange exchange_;
  std::vector<Future> step_size_checks_;
  DriftCheck drift_;
};

}  // namespace braid::detail
