#include "schedule/families.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <vector>

namespace braid::schedule::detail {
namespace {

enum class Leg : uint8_t { Down, Up };

/// The next microbatch's action of some kind, at the rank's stage on one leg of the V.
struct Move {
  Kind kind;
  Leg leg;
};

constexpr Move kDownF{Kind::Forward, Leg::Down};
constexpr Move kDownB{Kind::Backward, Leg::Down};
constexpr Move kDownI{Kind::Input, Leg::Down};
constexpr Move kUpF{Kind::Forward, Leg::Up};
constexpr Move kUpB{Kind::Backward, Leg::Up};
constexpr Move kUpI{Kind::Input, Leg::Up};
constexpr Move kOldestW{Kind::Weight, Leg::Down};  // on whichever leg it is

struct Phase {
  int repeats;
  std::vector<Move> moves;
};

// A schedule's phases need some least number of microbatches. With fewer, they are laid out for `planned`, and only the
// microbatches from `first` on are kept, as many as are wanted: what is left of a valid schedule is valid.
Schedule from_phases(const Shape& shape, int planned, int first, std::vector<Phase> (*phases)(int p, int r, int m)) {
  Schedule schedule;
  for (int rank = 0; rank < shape.ranks; ++rank) {
    std::vector<Action>& actions = schedule.ranks.emplace_back();
    std::array<int, 2> forwards{};
    std::array<int, 2> backwards{};
    std::deque<Action> weights;
    const auto make = [&](Move move) {
      if (move.kind == Kind::Weight) {
        actions.push_back(weights.front());
        weights.pop_front();
        return;
      }
      const int stage = move.leg == Leg::Down ? rank : (2 * shape.ranks) - 1 - rank;
      int& count = (move.kind == Kind::Forward ? forwards : backwards).at(static_cast<size_t>(move.leg));
      const int microbatch = count++ - first;
      actions.push_back({stage, move.kind, microbatch});
      if (move.kind == Kind::Input) weights.push_back({stage, Kind::Weight, microbatch});
    };
    for (const Phase& phase : phases(shape.ranks, rank, planned)) {
      for (int i = 0; i < phase.repeats; ++i) std::ranges::for_each(phase.moves, make);
    }
    actions.insert(actions.end(), weights.begin(), weights.end());
    std::erase_if(actions, [&](const Action& a) { return a.microbatch < 0 || a.microbatch >= shape.microbatches; });
  }
  return schedule;
}

// For rank r of p, with m microbatches. The rank fills the wait for its first gradient with forwards, up to 2p live
// activations. At the end it defers its W, so that gradients move on at once.
std::vector<Phase> zero_bubble_phases(int p, int r, int m) {
  return {
      {(2 * (p - r)) - 1, {kDownF}},
      {r, {kUpF, kDownF}},
      {p - r, {kUpF, kUpI, kOldestW}},
      {m - p, {kDownF, kDownI, kOldestW, kUpF, kUpI, kOldestW}},
      {r, {kDownI, kUpI}},
      {p - r, {kDownI, kOldestW}},
  };
}

// The steady phase pairs the forward of one leg with the whole backward of the other. Only the ramps split B.
std::vector<Phase> dual_pipe_phases(int p, int r, int m) {
  const int below = p - 1 - r;
  return {
      {2 * below, {kDownF}},           {r + 1, {kDownF, kUpF}},
      {below, {kUpI, kOldestW, kUpF}}, {m - p - below, {kDownF, kUpB, kUpF, kDownB}},
      {below, {kUpB, kUpF, kDownB}},   {(r + 1) / 2, {kUpB, kDownB}},
      {(r + 1) % 2, {kUpB, kDownI}},   {(r + 1) / 2, {kUpI, kDownI}},
      {below, {kOldestW, kDownI}},
  };
}

}  // namespace

Schedule zero_bubble_v(const Shape& shape) {
  return from_phases(shape, std::max(shape.microbatches, (2 * shape.ranks) - 1), 0, zero_bubble_phases);
}

// It keeps the last microbatches, and with them the cool-down, where the deferred W fill the bubbles.
Schedule dual_pipe_v(const Shape& shape) {
  const int planned = std::max(shape.microbatches, 2 * shape.ranks);
  return from_phases(shape, planned, planned - shape.microbatches, dual_pipe_phases);
}

}  // namespace braid::schedule::detail
