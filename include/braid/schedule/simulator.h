#pragma once

#include <braid/schedule/schedule.h>

#include <vector>

namespace braid::schedule {

/// What one microbatch costs a stage, in any units of time and of size. A B costs `input + weight`.
struct StageCosts {
  double forward = 1;
  double input = 1;
  double weight = 1;
  double transfer = 0;    ///< from this stage to the next one or back, when that is on another rank
  double activation = 1;  ///< the size of what an F keeps until its B or W has ended
};

struct TimedAction {
  Action action;
  double start = 0;
  double end = 0;
};

struct RankTimeline {
  std::vector<TimedAction> actions;  ///< the compute actions, in order
  double busy = 0;                   ///< the time spent in them
  double peak_activations = 0;       ///< the largest total size that is live at once
};

struct Simulation {
  std::vector<RankTimeline> ranks;
  double step_time = 0;
  double bubble_share = 0;      ///< idle time over all time, for all ranks together
  double peak_activations = 0;  ///< of the rank that holds the most
};

/// Times one step under the rules in check.h. `costs` has an entry for each stage, or one for all of them.
/// Without transfers in the schedule, data arrives `transfer` after it is made, whatever else is on its way.
/// Throws a UsageError as `check` does, and for a wrong number of costs or a negative cost.
Simulation simulate(const Schedule& schedule, const std::vector<StageCosts>& costs = {StageCosts{}});

}  // namespace braid::schedule
