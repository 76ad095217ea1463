#pragma once

#include <braid/schedule/index.h>
#include <braid/schedule/simulator.h>

#include <vector>

namespace braid::schedule::detail {

/// Runs a schedule on paper, under the rules in check.h, and returns each rank's compute actions with their times.
/// `index` comes from `check_lists`; `costs` has one entry, or one for each stage.
/// Throws a Fault for a deadlock, and for a RECV that would meet the wrong SEND.
std::vector<std::vector<TimedAction>> play(const Schedule& schedule, const Index& index,
                                           const std::vector<StageCosts>& costs);

/// The entry of `costs` for a stage.
inline const StageCosts& costs_of(const std::vector<StageCosts>& costs, int stage) {
  return costs[costs.size() == 1 ? 0 : stage];
}

}  // namespace braid::schedule::detail
