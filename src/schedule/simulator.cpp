#include <braid/error.h>
#include <braid/schedule/simulator.h>

#include "schedule/index.h"
#include "schedule/play.h"

#include <algorithm>
#include <cmath>

namespace braid::schedule {
namespace {

void check_costs(const std::vector<StageCosts>& costs, size_t stages) {
  if (costs.size() != 1 && costs.size() != stages) {
    throw UsageError("got costs for {} stages, but the schedule has {}; give one for each, or one for all",
                     costs.size(), stages);
  }
  for (const StageCosts& stage : costs) {
    for (const double cost : {stage.forward, stage.input, stage.weight, stage.transfer, stage.activation}) {
      if (!std::isfinite(cost) || cost < 0) throw UsageError("a cost must be a finite number from 0 up, not {}", cost);
    }
  }
}

RankTimeline summarise(std::vector<TimedAction> actions, const std::vector<StageCosts>& costs, bool trains) {
  RankTimeline timeline{.actions = std::move(actions)};
  double live = 0;
  for (const auto& [action, start, end] : timeline.actions) {
    const double size = detail::costs_of(costs, action.stage).activation;
    timeline.busy += end - start;
    if (action.kind == Kind::Forward) live += size;
    timeline.peak_activations = std::max(timeline.peak_activations, live);
    if (action.kind == Kind::Backward || action.kind == Kind::Weight || !trains) live -= size;
  }
  return timeline;
}

}  // namespace

Simulation simulate(const Schedule& schedule, const std::vector<StageCosts>& costs) {
  const detail::Index index = detail::check_lists(schedule);
  check_costs(costs, index.stages());

  Simulation result;
  double busy = 0;
  for (auto& actions : detail::play(schedule, index, costs)) {
    const RankTimeline& rank = result.ranks.emplace_back(summarise(std::move(actions), costs, index.trains()));
    result.step_time = std::max(result.step_time, rank.actions.back().end);
    result.peak_activations = std::max(result.peak_activations, rank.peak_activations);
    busy += rank.busy;
  }
  const double total = result.step_time * static_cast<double>(result.ranks.size());
  if (!std::isfinite(total)) throw UsageError("the costs are too large to add up; give them in a larger unit");
  if (busy < total) result.bubble_share = (total - busy) / total;
  return result;
}

}  // namespace braid::schedule
