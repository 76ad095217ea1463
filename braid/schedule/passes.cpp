#include <braid/schedule/index.h>
#include <braid/schedule/passes.h>
#include <braid/schedule/play.h>

#include <algorithm>
#include <vector>

namespace braid::schedule {
namespace {

// Takes the compute actions of all ranks in the order in which they end, with equal costs and short transfers, and
// appends each SEND and its RECV to their two lists at the same moment. Both ends of a link thus agree on the order,
// and a RECV is posted before the action that its rank is running when the data is sent, so the transfer can overlap
// it.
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

/// Adds to a rank's list the UNSHARD, REDUCE_GRAD and last RESHARD of one of its stages, where they are missing.
void add_sharding(std::vector<Action>& actions, int stage, bool trains) {
  const auto lacks = [&](Kind kind) { return std::ranges::count(actions, Action{stage, kind}) == 0; };
  const auto computes = [&](const Action& action) { return action.stage == stage && is_compute(action.kind); };
  const auto uses = [&](const Action& action) { return action.stage == stage && !is_transfer(action.kind); };
  // The transfers that follow go first, so that no other rank waits for a collective.
  const auto append_after = [&](const auto& last, Kind kind) {
    const auto next = std::find_if(last.base(), actions.end(), [](const Action& a) { return !is_transfer(a.kind); });
    actions.insert(next, {stage, kind});
  };

  if (lacks(Kind::Unshard)) actions.insert(std::ranges::find_if(actions, computes), {stage, Kind::Unshard});
  if (trains && lacks(Kind::ReduceGrad)) {
    append_after(std::ranges::find_if(actions.rbegin(), actions.rend(), computes), Kind::ReduceGrad);
  }
  if (std::ranges::count(actions, Action{stage, Kind::Unshard}) >
      std::ranges::count(actions, Action{stage, Kind::Reshard})) {
    append_after(std::ranges::find_if(actions.rbegin(), actions.rend(), uses), Kind::Reshard);
  }
}

}  // namespace

Schedule compile(Schedule schedule) {
  const detail::Index index = detail::check_lists(schedule);
  if (!index.has_transfers()) schedule = with_transfers(schedule, index);
  for (int stage = 0; stage < index.stages(); ++stage) {
    add_sharding(schedule.ranks[index.rank(stage)], stage, index.trains());
  }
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
