#include "schedule/families.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

namespace braid::schedule::detail {
namespace {

// V-Half starts from a timetable, in which every action takes one tick. A rank has six actions for each microbatch, so
// microbatch b repeats the ticks of microbatch 0, 6b later, and those must differ modulo 6 on each rank. A microbatch
// takes two ticks a rank on its way down and one on its way up, and so does its gradient. The activations of a rank's
// two stages then live for about 6p ticks together, so it holds about p of them, half of what 1F1B needs.
//
// The timetable ramps up and down slowly, so it serves only as the priority of a list scheduler: at each tick, each
// rank runs its most urgent action that is ready and keeps within the timetable's peak. Forwards stay in the
// timetable's order, so the earliest action that is left can always run.
class HalfScheduler {
 public:
  explicit HalfScheduler(const Shape& shape)
      : ranks_(shape.ranks), microbatches_(shape.microbatches), stages_(2 * static_cast<size_t>(shape.ranks)) {
    for (int rank = 0; rank < ranks_; ++rank) lay_out(rank);
  }

  Schedule run() && {
    Schedule schedule{std::vector<std::vector<Action>>(ranks_)};
    std::vector<Action> tick;
    do {
      tick.clear();
      for (int rank = 0; rank < ranks_; ++rank) {
        if (const auto action = pick(rank)) tick.push_back(schedule.ranks[rank].emplace_back(*action));
      }
      for (const Action& action : tick) ++queue(action.stage, action.kind).done;
    } while (!tick.empty());
    return schedule;
  }

 private:
  static constexpr int kPeriod = 6;

  /// The actions of one kind at one stage, which run in the order of their microbatches.
  struct Queue {
    int first_tick = 0;
    int done = 0;

    int due() const { return first_tick + (kPeriod * done); }
  };

  /// The other stage on the same rank.
  int opposite(int stage) const { return (2 * ranks_) - 1 - stage; }

  Queue& queue(int stage, Kind kind) { return stages_[stage].at(static_cast<size_t>(kind)); }
  int done(int stage, Kind kind) { return queue(stage, kind).done; }

  void lay_out(int rank) {
    std::array<bool, kPeriod> taken{};
    const auto place = [&](int stage, Kind kind, int tick) {
      while (std::exchange(taken.at(tick % kPeriod), true)) ++tick;
      queue(stage, kind).first_tick = tick;
    };
    const int pause = ranks_ % 2 == 0 ? 3 : 0;  // between the passes; it keeps F and I on different ticks
    const int backward = (3 * ranks_) - 1 + pause;
    const int down = 2 * rank;
    const int up = (3 * ranks_) - 2 - rank;
    place(rank, Kind::Forward, down);
    place(opposite(rank), Kind::Forward, up);
    place(opposite(rank), Kind::Input, backward + down);
    place(rank, Kind::Input, backward + up + 1);
    for (const int stage : {opposite(rank), rank}) place(stage, Kind::Weight, queue(stage, Kind::Input).first_tick);
  }

  bool ready(int stage, Kind kind) {
    const int next = done(stage, kind);
    if (kind == Kind::Weight) return next < done(stage, Kind::Input);
    if (kind == Kind::Input) return next < (stage == opposite(0) ? done(stage, Kind::Forward) : done(stage + 1, kind));

    const int other = opposite(stage);
    const int live = next + done(other, kind) - done(stage, Kind::Weight) - done(other, Kind::Weight);
    const bool in_turn = done(other, kind) == microbatches_ || queue(stage, kind).due() < queue(other, kind).due();
    return in_turn && live < 2 * ((ranks_ / 2) + 1) && next < (stage == 0 ? microbatches_ : done(stage - 1, kind));
  }

  std::optional<Action> pick(int rank) {
    // Once the last microbatch has entered, W only fills gaps: no other rank waits for it.
    const bool draining = done(rank, Kind::Forward) == microbatches_;
    const auto priority = [&](int stage, Kind kind) {
      return std::pair(draining && kind == Kind::Weight, queue(stage, kind).due());
    };
    std::optional<Action> best;
    for (const int stage : {rank, opposite(rank)}) {
      for (const Kind kind : {Kind::Forward, Kind::Input, Kind::Weight}) {
        if (ready(stage, kind) && (!best || priority(stage, kind) < priority(best->stage, best->kind))) {
          best = Action{stage, kind, done(stage, kind)};
        }
      }
    }
    return best;
  }

  int ranks_;
  int microbatches_;
  std::vector<std::array<Queue, static_cast<size_t>(Kind::Weight) + 1>> stages_;
};

}  // namespace

Schedule v_half(const Shape& shape) { return HalfScheduler(shape).run(); }

}  // namespace braid::schedule::detail
