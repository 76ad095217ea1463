#pragma once

/// \file
/// Saves a checkpoint at the moment when a job fails.

#include <braid/checkpoint/checkpoint.h>

#include <functional>
#include <memory>
#include <string>

namespace braid {

/// When a rank dies or stalls, the surviving ranks save the last finished step among the run's `Checkpoints`, provided
/// that one rank survives of each group of `replicas`. The survivors need only the file system for that, and no help
/// from the lost ranks, rank 0 included. The checkpoint never mixes two steps.
///
/// Run the training loop inside `run`, and change the state only inside `update`. Launchers send SIGTERM to the
/// survivors, so `run` holds that signal back until they have saved, unless the program has a handler of its own.
class FailureSaver {
 public:
  /// A function that one surviving rank calls with a sentence on how the save has gone.
  using Reporter = std::function<void(const std::string& sentence)>;

  /// The call is collective over the ranks of `checkpoints`, and comes after `Checkpoints::resume`. `replicas` is the
  /// group of the ranks that hold the same state as this rank, such as DDP's group. `step` is the number of finished
  /// steps. `state` returns what to save, always with the same names, and any thread may call it. Without `report`, the
  /// sentence goes to stderr.
  FailureSaver(Checkpoints& checkpoints, const Group& replicas, int64_t step, std::function<State()> state,
               Reporter report = nullptr);
  FailureSaver(const FailureSaver&) = delete;
  FailureSaver& operator=(const FailureSaver&) = delete;
  /// Calls `cancel`.
  ~FailureSaver();

  /// Calls `work`. If that throws, this rank takes its part in the save, and then throws the error again. A UsageError
  /// cancels the save instead.
  void run(const std::function<void()>& work);

  /// Calls `apply`, which takes the state to that of `step`, once all ranks have come this far. `apply` must call no
  /// collective: call `Optimizer::prepare_step` before, and `finish_step` in it. If the job fails after any rank has
  /// begun its `apply`, every survivor runs its own, perhaps on another thread. The call is collective.
  void update(int64_t step, const std::function<void()>& apply);

  /// From now on, no rank of the job saves on a failure. The call is not collective.
  void cancel();

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace braid
