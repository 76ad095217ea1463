#include <braid/schedule/passes.h>

#include "schedule/index.h"
#include "schedule/play.h"

#include <algorithm>
#include <map>
#include <vector>

namespace braid::schedule {
namespace {

// Takes the compute actions of all ranks in the order in which they end, with equal costs and short transfers, and
// appends each SEND and its RECV to their two lists at the same moment. Both ends of a link thus agree on the order,
// and a RECV is posted before the action that its rank is running when the data is sent, so the transfer can overlap
// it. Since all transfers are in one global order, the result also runs if each of them blocks its rank.
Schedule with_transfers(const Schedule& schedule, const detail::Index& index) {
  std::vector<TimedAction> by_end;
  for (const auto& actions : detail::play(schedule, index, {StageCosts{.transfer = 0.125}})) {
    by_end.insert(by_end.end(), actions.begin(), actions.end());
  }
  std::ranges::stable_sort(by_end, {}, &TimedAction::end);

  Schedule result{std::vector<std::vector<Action>>(schedule.ranks.size())};
  std::vector<int> copied(schedule.ranks.size());
  const auto copy_up_to = [&](size_t rank, int end) {
    const auto first = schedule.ranks[rank].begin();
    result.ranks[rank].insert(result.ranks[rank].end(), first + std::exchange(copied[rank], end), first + end);
  };
  for (const TimedAction& timed : by_end) {
    const detail::Place place = index.find(timed.action);
    copy_up_to(place.rank, place.position + 1);
    if (const auto send = index.send_after(timed.action)) {
      const Action receive = detail::counterpart(*send);
      if (index.rank(receive.stage) == place.rank) continue;
      result.ranks[place.rank].push_back(*send);
      result.ranks[index.rank(receive.stage)].push_back(receive);
    }
  }
  for (size_t rank = 0; rank < copied.size(); ++rank) copy_up_to(rank, static_cast<int>(schedule.ranks[rank].size()));
  return result;
}

/// A rank's list with the UNSHARD, REDUCE_GRAD and last RESHARD of each of its stages, where they are missing.
std::vector<Action> with_sharding(const std::vector<Action>& actions, bool trains) {
  struct Uses {
    size_t last_compute = 0;
    size_t last = 0;  // of its actions other than transfers
    bool unshards = false;
    bool reduces = false;
    bool ends_sharded = false;
  };
  std::map<int, Uses> stages;
  for (size_t i = 0; i < actions.size(); ++i) {
    const Kind kind = actions[i].kind;
    if (is_transfer(kind)) continue;
    Uses& uses = stages[actions[i].stage];
    uses.last = i;
    if (is_compute(kind)) uses.last_compute = i;
    if (kind != Kind::ReduceGrad) uses.ends_sharded = kind == Kind::Reshard;
    uses.unshards |= kind == Kind::Unshard;
    uses.reduces |= kind == Kind::ReduceGrad;
  }

  std::vector<Action> result;
  for (size_t next = 0; next < actions.size();) {
    const size_t i = next++;
    const auto [stage, kind, microbatch] = actions[i];
    Uses& uses = stages.at(stage);
    if (is_compute(kind) && !std::exchange(uses.unshards, true)) result.push_back({stage, Kind::Unshard});
    result.push_back(actions[i]);
    if (is_transfer(kind)) continue;
    // The transfers that follow go first, so that no other rank waits for a collective.
    while (next < actions.size() && is_transfer(actions[next].kind)) result.push_back(actions[next++]);
    if (i == uses.last_compute && trains && !uses.reduces) result.push_back({stage, Kind::ReduceGrad});
    if (i == uses.last && !uses.ends_sharded) result.push_back({stage, Kind::Reshard});
  }
  return result;
}

}  // namespace

Schedule compile(Schedule schedule) {
  detail::drop_blocking_transfers(schedule);
  const detail::Index index(schedule);
  if (!index.has_transfers()) schedule = with_transfers(schedule, index);
  for (auto& actions : schedule.ranks) actions = with_sharding(actions, index.trains());
  check(schedule);
  return schedule;
}

Schedule forward_only(const Schedule& schedule) {
  Schedule forwards = schedule;
  for (auto& actions : forwards.ranks) {
    std::erase_if(actions, [](const Action& action) { return action.kind != Kind::Forward; });
  }
  return forwards;
}

}  // namespace braid::schedule
