#pragma once

#include <braid/schedule/schedule.h>

#include <vector>

namespace braid::schedule {

/// What one microbatch costs a stage, in any units of time and of size. A B costs `input + weight`.
struct StageCosts {
  double forward = 1;
  double input = 1;
  double weight = 1;
  double transfer = 0;    ///< The time of a transfer to or from the next stage, if that is on another rank.
  double activation = 1;  ///< The size of the activations that an F keeps until its B or W has ended.
};

struct TimedAction {
  Action action;
  double start = 0;
  double end = 0;
};

struct RankTimeline {
  std::vector<TimedAction> actions;  ///< The rank's compute actions, in order.
  double busy = 0;                   ///< The time that the rank spends in compute actions.
  double peak_activations = 0;       ///< The largest total size of the activations that the rank keeps at once.
};

struct Simulation {
  std::vector<RankTimeline> ranks;
  double step_time = 0;
  double bubble_share = 0;      ///< The fraction of the step in which ranks are idle, over all ranks.
  double peak_activations = 0;  ///< The largest `peak_activations` of any rank.
};

/// Simulates one step under the rules in check.h. `costs` has an entry for each stage, or one entry for all stages.
/// If the schedule has no SEND and RECV actions, each transfer takes `transfer`, and none delays another.
/// Throws a UsageError as `check` does, and for a wrong number of costs or a negative cost.
Simulation simulate(const Schedule& schedule, const std::vector<StageCosts>& costs = {StageCosts{}});

}  // namespace braid::schedule
