#include "schedule/play.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <string>
#include <tuple>

namespace braid::schedule::detail {
namespace {

bool is_send(const Action& action) { return action.kind == Kind::SendForward || action.kind == Kind::SendBackward; }

// Each rank runs until it needs data that has not arrived, and is woken when some does. No action's times depend on
// the order in which the ranks take their turns, so no global clock is needed, and one run stands for all: if this one
// ends, then no timing can deadlock.
class Player {
 public:
  Player(const Schedule& schedule, const Index& index, const std::vector<StageCosts>& costs, Queues queues)
      : schedule_(schedule),
        index_(index),
        costs_(costs),
        queues_(queues),
        arrival_(index.slots(), kNotYet),
        next_(schedule.ranks.size()),
        timelines_(schedule.ranks.size()),
        awake_(schedule.ranks.size()) {
    std::iota(awake_.begin(), awake_.end(), 0);
  }

  std::vector<std::vector<TimedAction>> run() && {
    for (; !awake_.empty(); awake_.pop_front()) advance(awake_.front());
    for (int rank = 0; rank < static_cast<int>(next_.size()); ++rank) {
      if (!finished(rank)) throw deadlock(rank);
    }
    return std::move(timelines_);
  }

 private:
  static constexpr double kNotYet = -1;

  /// The transfers between two ranks that one of them has posted and the other has not.
  struct Link {
    std::deque<TimedAction> unmatched;
    double free_at = 0;
  };

  bool finished(int rank) const { return next_[rank] == schedule_.ranks[rank].size(); }
  const Action& current(int rank) const { return schedule_.ranks[rank][next_[rank]]; }
  double now(int rank) const { return timelines_[rank].empty() ? 0 : timelines_[rank].back().end; }

  void advance(int rank) {
    for (; !finished(rank); ++next_[rank]) {
      const Action& action = current(rank);
      if (is_transfer(action.kind)) post(rank, action);
      if (is_compute(action.kind) && !try_compute(rank, action)) return;
    }
  }

  bool try_compute(int rank, const Action& action) {
    const auto receive = index_.receive_before(action);
    const double arrival = receive ? arrival_[index_.slot(*receive)] : 0;
    if (arrival == kNotYet) return false;
    const double start = std::max(now(rank), arrival);
    timelines_[rank].push_back({action, start, start + duration(action)});

    const auto send = index_.send_after(action);
    if (send && !index_.has(*send)) deliver(*send, now(rank));
    return true;
  }

  double duration(const Action& action) const {
    const StageCosts& costs = costs_of(costs_, action.stage);
    if (action.kind == Kind::Forward) return costs.forward;
    if (action.kind == Kind::Input) return costs.input;
    const bool whole = action == index_.backward(action.stage, action.microbatch);
    return whole ? costs.input + costs.weight : costs.weight;
  }

  Link& link_of(const Action& transfer) {
    const Action send = is_send(transfer) ? transfer : counterpart(transfer);
    const int from = index_.rank(send.stage);
    const int to = index_.rank(counterpart(send).stage);
    if (queues_ == Queues::Separate) return links_[{from, to, send.kind}];
    return links_[{std::min(from, to), std::max(from, to), Kind{}}];
  }

  void post(int rank, const Action& transfer) {
    Link& link = link_of(transfer);
    if (link.unmatched.empty() || index_.rank(link.unmatched.front().action.stage) == rank) {
      link.unmatched.push_back({transfer, now(rank)});
      return;
    }
    const TimedAction head = link.unmatched.front();
    link.unmatched.pop_front();
    if (head.action != counterpart(transfer)) throw mismatch(transfer, head.action);
    link.free_at = deliver(is_send(transfer) ? transfer : head.action, std::max({link.free_at, head.start, now(rank)}));
  }

  /// Returns the time of arrival.
  double deliver(const Action& send, double start) {
    const Action receive = counterpart(send);
    const int boundary = std::min(send.stage, receive.stage);
    awake_.push_back(index_.rank(receive.stage));
    return arrival_[index_.slot(receive)] =
               start + (index_.crosses(boundary) ? costs_of(costs_, boundary).transfer : 0);
  }

  Fault mismatch(const Action& ours, const Action& theirs) const {
    return {index_.find(ours),
            "rank {}: {} {} {} on rank {}, not {}; both ranks must list the transfers between them in the same order",
            index_.rank(ours.stage),
            to_string(ours),
            is_send(ours) == is_send(theirs) ? "would deadlock: it meets" : "is misordered: it meets",
            to_string(theirs),
            index_.rank(theirs.stage),
            to_string(counterpart(ours))};
  }

  /// The action of the adjacent stage that a blocked rank waits for.
  Action awaited(int rank) const {
    const auto receive = index_.receive_before(current(rank));
    if (!receive) throw Error("rank {} is blocked at {}, which needs no data", rank, to_string(current(rank)));
    const Action send = counterpart(*receive);
    if (index_.has(send)) return send;
    if (send.kind == Kind::SendForward) return {send.stage, Kind::Forward, send.microbatch};
    return index_.backward(send.stage, send.microbatch);
  }

  /// Every blocked rank waits for a blocked rank, so following the waits from one of them leads into a cycle.
  Fault deadlock(int blocked) const {
    for (size_t hops = 0; hops < next_.size(); ++hops) blocked = index_.rank(awaited(blocked).stage);
    std::string cycle;
    for (int rank = blocked; cycle.empty() || rank != blocked; rank = index_.rank(awaited(rank).stage)) {
      cycle += fmt::format("{}rank {} waits at {} for {}", cycle.empty() ? "" : "; ", rank, to_string(current(rank)),
                           to_string(awaited(rank)));
    }
    return {index_.find(current(blocked)), "deadlock: {}, which comes later on rank {}", cycle, blocked};
  }

  const Schedule& schedule_;
  const Index& index_;
  const std::vector<StageCosts>& costs_;
  Queues queues_;
  std::vector<double> arrival_;  // by the slot of the RECV, whether or not the schedule spells it out
  std::vector<size_t> next_;
  std::vector<std::vector<TimedAction>> timelines_;
  std::deque<int> awake_;
  std::map<std::tuple<int, int, Kind>, Link> links_;
};

/// Whether the schedule ends even if every SEND and RECV blocks its rank until the other end has come to it.
bool runs_with_blocking_transfers(const Schedule& schedule, const Index& index) {
  std::vector<std::deque<Action>> transfers;
  for (const auto& actions : schedule.ranks) {
    std::ranges::copy_if(actions, std::back_inserter(transfers.emplace_back()), is_transfer, &Action::kind);
  }
  std::deque<int> awake(transfers.size());
  std::iota(awake.begin(), awake.end(), 0);
  for (; !awake.empty(); awake.pop_front()) {
    const int rank = awake.front();
    if (transfers[rank].empty()) continue;
    const Action other_end = counterpart(transfers[rank].front());
    const int peer = index.rank(other_end.stage);
    if (transfers[peer].front() != other_end) continue;
    for (const int end : {rank, peer}) {
      transfers[end].pop_front();
      awake.push_back(end);
    }
  }
  return std::ranges::all_of(transfers, [](const auto& left) { return left.empty(); });
}

}  // namespace

std::vector<std::vector<TimedAction>> play(const Schedule& schedule, const Index& index,
                                           const std::vector<StageCosts>& costs, Queues queues) {
  return Player(schedule, index, costs, queues).run();
}

void drop_blocking_transfers(Schedule& schedule) {
  const Index index = check_lists(schedule);
  try {
    play(schedule, index, {StageCosts{}});
    if (runs_with_blocking_transfers(schedule, index)) return;
  } catch (const Fault&) {
    play(schedule, index, {StageCosts{}}, Queues::Separate);
  }
  for (auto& actions : schedule.ranks) {
    std::erase_if(actions, [](const Action& action) { return is_transfer(action.kind); });
  }
}

}  // namespace braid::schedule::detail
