#pragma once

/// \file
/// Predicts a schedule's step time, idle time and memory, without running it.

#include <braid/schedule/schedule.h>

#include <vector>

namespace braid::schedule {

/// What one microbatch costs a stage, in any units of time and of size. A B costs `input + weight`.
struct StageCosts {
  double forward = 1;     ///< The time of an F.
  double input = 1;       ///< The time of an I: the gradients of the stage's inputs.
  double weight = 1;      ///< The time of a W: the gradients of the stage's parameters.
  double transfer = 0;    ///< The time of a transfer to or from the next stage, if that is on another rank.
  double activation = 1;  ///< The size of the activations that an F keeps until its B or W has ended.
};

/// A compute action with its simulated times, which count from the start of the step.
struct TimedAction {
  Action action;     ///< The action as the schedule has it.
  double start = 0;  ///< When the rank begins the action.
  double end = 0;    ///< When the rank finishes the action.
};

/// What one rank does in a simulated step.
struct RankTimeline {
  std::vector<TimedAction> actions;  ///< The rank's compute actions, in order.
  double busy = 0;                   ///< The time that the rank spends in compute actions.
  double peak_activations = 0;       ///< The largest total size of the activations that the rank keeps at once.
};

/// The result of `simulate`, in the units of the `StageCosts`.
struct Simulation {
  std::vector<RankTimeline> ranks;  ///< One timeline for each rank, in rank order.
  double step_time = 0;             ///< The time until the last rank finishes.
  double bubble_share = 0;          ///< The fraction of the step in which ranks are idle, over all ranks.
  double peak_activations = 0;      ///< The largest `peak_activations` of any rank.
};

/// Simulates one step under the rules in check.h. `costs` has an entry for each stage, or one entry for all stages.
/// If the schedule has no SEND and RECV actions, each transfer takes `transfer`, and none delays another.
/// Throws a UsageError as `check` does, and for a wrong number of costs or a negative cost.
Simulation simulate(const Schedule& schedule, const std::vector<StageCosts>& costs = {StageCosts{}});

}  // namespace braid::schedule
