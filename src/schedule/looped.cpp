#include "schedule/families.h"

#include <algorithm>
#include <vector>

namespace braid::schedule::detail {
namespace {

// Microbatches travel in rounds: a rank runs a round through its first stage, then through its second, and so on, and
// the other way for the backward pass. That fixes an order for the rank's forwards and one for its backwards. It runs
// some forwards, its lead, and then takes one of each in turn. Six schedules differ only in these numbers.
struct Loop {
  int rounds = 1;
  int lead = 0;        ///< of the last rank
  int extra_lead = 0;  ///< what each rank has more than the next
  bool split = false;  ///< B becomes I and W, and rank r runs each W after r more I
};

std::vector<Action> looped_rank(const Shape& shape, const Loop& loop, int rank) {
  const int last_lap = shape.stages_per_rank - 1;
  std::vector<Action> forwards;
  std::vector<Action> backwards;
  for (int round = 0, first = 0; round < loop.rounds; ++round) {
    const int size = (shape.microbatches + loop.rounds - 1 - round) / loop.rounds;
    for (int lap = 0; lap <= last_lap; ++lap) {
      for (int microbatch = first; microbatch < first + size; ++microbatch) {
        forwards.push_back({(lap * shape.ranks) + rank, Kind::Forward, microbatch});
        backwards.push_back({((last_lap - lap) * shape.ranks) + rank, Kind::Backward, microbatch});
      }
    }
    first += size;
  }

  std::vector<Action> actions;
  const int count = static_cast<int>(forwards.size());
  const auto take = [&](const std::vector<Action>& order, int at, Kind kind) {
    if (at >= 0 && at < count) actions.push_back({order[at].stage, kind, order[at].microbatch});
  };
  const int lead = loop.lead + (loop.extra_lead * (shape.ranks - 1 - rank));
  for (int turn = -lead; turn < count + rank; ++turn) {
    take(forwards, turn + lead, Kind::Forward);
    take(backwards, turn, loop.split ? Kind::Input : Kind::Backward);
    if (loop.split) take(backwards, turn - rank, Kind::Weight);
  }
  return actions;
}

Schedule looped(const Shape& shape, const Loop& loop) {
  Schedule schedule;
  for (int rank = 0; rank < shape.ranks; ++rank) schedule.ranks.push_back(looped_rank(shape, loop, rank));
  return schedule;
}

/// As many rounds as can each keep all ranks busy, and the shortest lead that brings a microbatch to the last stage.
Schedule depth_first(const Shape& shape, int extra_lead, bool split) {
  const int rounds = std::max(1, shape.microbatches / shape.ranks);
  const int largest_round = (shape.microbatches + rounds - 1) / rounds;
  return looped(shape, {rounds, (shape.stages_per_rank - 1) * largest_round, extra_lead, split});
}

}  // namespace

Schedule all_forwards_first(const Shape& shape) {
  return looped(shape, {.lead = shape.stages_per_rank * shape.microbatches});
}

Schedule one_forward_one_backward(const Shape& shape) {
  return depth_first(shape, /*extra_lead=*/shape.stages_per_rank == 1 ? 1 : 2, /*split=*/false);
}

Schedule deferred_weights(const Shape& shape) { return depth_first(shape, /*extra_lead=*/1, /*split=*/true); }

}  // namespace braid::schedule::detail
