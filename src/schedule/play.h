#pragma once

#include <braid/schedule/simulator.h>

#include "schedule/index.h"

#include <vector>

namespace braid::schedule::detail {

/// Which of the transfers between two ranks form one queue, whose SENDs and RECVs are matched in order.
enum class Queues : uint8_t {
  Shared,    ///< All of them: the rules in check.h.
  Separate,  ///< A queue for each kind and sender, so that two ranks may each send before they receive, as in PyTorch.
};

/// Runs a schedule on paper, and returns each rank's compute actions with their times.
/// `index` comes from `check_lists`; `costs` has one entry, or one for each stage.
/// Throws a Fault for a deadlock, and for a RECV that would meet the wrong SEND.
std::vector<std::vector<TimedAction>> play(const Schedule& schedule, const Index& index,
                                           const std::vector<StageCosts>& costs, Queues queues = Queues::Shared);

/// Does what `check` does, but a schedule that runs only with separate queues passes too. Such a schedule loses all
/// of its transfers, and so does one that would deadlock if each SEND and RECV blocked its rank.
void drop_blocking_transfers(Schedule& schedule);

/// The entry of `costs` for a stage.
inline const StageCosts& costs_of(const std::vector<StageCosts>& costs, int stage) {
  return costs[costs.size() == 1 ? 0 : stage];
}

}  // namespace braid::schedule::detail
