#include <braid/base/choices.h>
#include <braid/base/error.h>
#include <braid/schedule/generators.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

namespace braid::schedule {
namespace {

// In a looped schedule, stage s is on rank s mod p. Microbatches travel in rounds: a rank runs a round through its
// first stage, then through its second, and so on, and the other way for the backward pass. That fixes an order for
// the rank's forwards and one for its backwards, and what is left to choose is how the two interleave.
struct Loop {
  int rounds = 1;
  int lead = 0;                   ///< the forwards that run before the rank starts to alternate
  std::optional<int> weight_lag;  ///< splits B: the number of later I that run between an I and its W
};

std::vector<Action> looped(const Shape& shape, int rank, const Loop& loop) {
  const int last = shape.stages_per_rank - 1;
  std::vector<Action> forwards;
  std::vector<Action> backwards;
  for (int round = 0, first = 0; round < loop.rounds; ++round) {
    const int size = (shape.microbatches + loop.rounds - 1 - round) / loop.rounds;
    for (int lap = 0; lap <= last; ++lap) {
      for (int microbatch = first; microbatch < first + size; ++microbatch) {
        forwards.push_back({(lap * shape.ranks) + rank, Kind::Forward, microbatch});
        backwards.push_back({((last - lap) * shape.ranks) + rank, Kind::Backward, microbatch});
      }
    }
    first += size;
  }

  std::vector<Action> actions;
  const int count = static_cast<int>(forwards.size());
  const auto take = [&](const std::vector<Action>& order, int at, Kind kind) {
    if (at >= 0 && at < count) actions.push_back({order[at].stage, kind, order[at].microbatch});
  };
  for (int turn = -loop.lead; turn < count + loop.weight_lag.value_or(0); ++turn) {
    take(forwards, turn + loop.lead, Kind::Forward);
    take(backwards, turn, loop.weight_lag ? Kind::Input : Kind::Backward);
    if (loop.weight_lag) take(backwards, turn - *loop.weight_lag, Kind::Weight);
  }
  return actions;
}

/// Rounds of at least one microbatch for each rank, and the shortest lead that lets the first backward start at once
/// on the last rank, with `slack` more for each rank that follows this one.
Loop depth_first(const Shape& shape, int rank, int slack) {
  const int rounds = std::max(1, shape.microbatches / shape.ranks);
  const int largest_round = (shape.microbatches + rounds - 1) / rounds;
  return {rounds, ((shape.stages_per_rank - 1) * largest_round) + (slack * (shape.ranks - 1 - rank))};
}

std::vector<Action> all_forwards_first(const Shape& shape, int rank) {
  return looped(shape, rank, {.lead = shape.stages_per_rank * shape.microbatches});
}

std::vector<Action> one_forward_one_backward(const Shape& shape, int rank) {
  return looped(shape, rank, depth_first(shape, rank, shape.stages_per_rank == 1 ? 1 : 2));
}

std::vector<Action> deferred_weights(const Shape& shape, int rank) {
  Loop loop = depth_first(shape, rank, 1);
  loop.weight_lag = rank;
  return looped(shape, rank, loop);
}

template <std::vector<Action> (*ForRank)(const Shape&, int)>
Schedule rank_by_rank(const Shape& shape) {
  Schedule schedule;
  for (int rank = 0; rank < shape.ranks; ++rank) schedule.ranks.push_back(ForRank(shape, rank));
  return schedule;
}

struct Generator {
  std::string_view name;
  int stages_per_rank;
  bool any_stages_per_rank;
  Schedule (*make)(const Shape&);
};

constexpr std::array kGenerators = {
    Generator{"GPipe", 1, false, rank_by_rank<all_forwards_first>},
    Generator{"1F1B", 1, false, rank_by_rank<one_forward_one_backward>},
    Generator{"ZB-H1", 1, false, rank_by_rank<deferred_weights>},
    Generator{"LoopedBFS", 2, true, rank_by_rank<all_forwards_first>},
    Generator{"Interleaved1F1B", 2, true, rank_by_rank<one_forward_one_backward>},
    Generator{"InterleavedZeroBubble", 2, true, rank_by_rank<deferred_weights>},
};

}  // namespace

std::vector<std::string> names() {
  std::vector<std::string> all;
  all.reserve(kGenerators.size());
  for (const Generator& generator : kGenerators) all.emplace_back(generator.name);
  return all;
}

Schedule generate(std::string_view name, Shape shape) {
  const Generator& generator = kGenerators.at(braid::detail::choose("schedule", name, names()));
  if (shape.stages_per_rank == 0) shape.stages_per_rank = generator.stages_per_rank;
  if (shape.ranks < 1 || shape.microbatches < 1 || shape.stages_per_rank < 1) {
    throw UsageError("{} needs at least 1 rank, 1 microbatch and 1 stage a rank, but got {}, {} and {}", generator.name,
                     shape.ranks, shape.microbatches, shape.stages_per_rank);
  }
  if (!generator.any_stages_per_rank && shape.stages_per_rank != generator.stages_per_rank) {
    throw UsageError(
        "{} needs stages_per_rank = {}, not {}; LoopedBFS, Interleaved1F1B and InterleavedZeroBubble take any number",
        generator.name, generator.stages_per_rank, shape.stages_per_rank);
  }
  const int64_t stages = int64_t{shape.ranks} * shape.stages_per_rank;
  if (stages > kMaxStages || stages * shape.microbatches > kMaxStageMicrobatches) {
    throw UsageError("{} stages with {} microbatches are beyond the limits of {} stages, and {} for their product",
                     stages, shape.microbatches, kMaxStages, kMaxStageMicrobatches);
  }
  return generator.make(shape);
}

}  // namespace braid::schedule
