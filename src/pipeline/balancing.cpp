#include "pipeline/balancing.h"

#include <algorithm>
#include <limits>
#include <set>
#include <tuple>
#include <utility>

namespace braid::detail {
namespace {

using Firsts = std::vector<std::ptrdiff_t>;

// Dynamic programming over (stages, layers) prefixes, twice: first for the least possible cost of the costliest stage,
// then, among the cuts that keep to it, for the least sum of squared costs, which evens out the other stages.
Firsts even_stages(const std::vector<double>& costs, int stages) {
  const auto count = std::ssize(costs);
  std::vector<double> before = {0};
  for (const double cost : costs) before.push_back(before.back() + cost);

  constexpr double kImpossible = std::numeric_limits<double>::infinity();
  std::vector<std::vector<std::ptrdiff_t>> last_cut(stages, std::vector<std::ptrdiff_t>(count + 1));
  const auto minimize = [&](const auto& with_stage) {
    std::vector<double> best(count + 1, kImpossible);
    best[0] = 0;
    for (int stage = 0; stage < stages; ++stage) {
      auto& cuts = last_cut[stage];
      // The first stage has only one place to begin, and the last only one to end.
      for (auto end = count; end >= (stage + 1 == stages ? count : 0); --end) {
        best[end] = kImpossible;
        for (std::ptrdiff_t cut = 0; cut < (stage == 0 ? std::min<std::ptrdiff_t>(end, 1) : end); ++cut) {
          const double score = with_stage(best[cut], before[end] - before[cut]);
          if (score < best[end]) std::tie(best[end], cuts[end]) = std::pair(score, cut);
        }
      }
    }
    return best[count];
  };
  const double limit = minimize([](double so_far, double cost) { return std::max(so_far, cost); });
  minimize([&](double so_far, double cost) { return cost <= limit ? so_far + (cost * cost) : kImpossible; });

  Firsts firsts(stages);
  for (int stage = stages - 1; stage > 0; --stage) {
    firsts[stage] = last_cut[stage][stage == stages - 1 ? count : firsts[stage + 1]];
  }
  return firsts;
}

/// A cut, and how unevenly it loads the ranks and the stages.
class Loads {
 public:
  Loads(const std::vector<double>& costs, const std::vector<int>& placement, Firsts firsts)
      : costs_(&costs),
        placement_(&placement),
        firsts_(std::move(firsts)),
        of_stages_(placement.size()),
        of_ranks_(placement.size()) {
    for (size_t layer = 0, stage = 0; layer < costs.size(); ++layer) {
      if (stage + 1 < firsts_.size() && std::cmp_equal(layer, firsts_[stage + 1])) ++stage;
      add(stage, costs[layer]);
    }
  }

  const Firsts& firsts() const { return firsts_; }
  double unevenness() const { return unevenness_; }

  bool has_layers(size_t stage) const {
    return firsts_[stage] < (stage + 1 < firsts_.size() ? firsts_[stage + 1] : std::ssize(*costs_));
  }

  /// Makes `stage` begin one layer later, or one earlier if `step` is -1.
  void move_cut(size_t stage, int step) {
    const double cost = (*costs_)[step > 0 ? firsts_[stage] : firsts_[stage] - 1];
    firsts_[stage] += step;
    add(stage - 1, step * cost);
    add(stage, -step * cost);
  }

 private:
  // The busiest rank sets the pace, and uneven stages lengthen the bubbles. On random Llamas under five schedules, this
  // weight came within 2%, on average, of the same search guided by the simulator's step time.
  static constexpr double kWeightOfStages = 0.25;

  void add(size_t stage, double cost) {
    const auto growth_of_square = [cost](double& load) { return cost * (std::exchange(load, load + cost) * 2 + cost); };
    unevenness_ +=
        growth_of_square(of_ranks_[(*placement_)[stage]]) + kWeightOfStages * growth_of_square(of_stages_[stage]);
  }

  const std::vector<double>* costs_;
  const std::vector<int>* placement_;
  Firsts firsts_;
  std::vector<double> of_stages_;
  std::vector<double> of_ranks_;
  double unevenness_ = 0;  // The weighted sum of the loads' squares.
};

/// The most even of `loads` and its neighbours. In a neighbour, one stage gives a layer away, each stage on the way
/// passes a layer on, and the last of them keeps it.
Loads best_neighbour(const Loads& loads) {
  constexpr double kRounding = 1e-9;
  const auto stages = std::ssize(loads.firsts());
  Loads best = loads;
  for (std::ptrdiff_t giver = 0; giver < stages; ++giver) {
    for (const int direction : {-1, 1}) {
      Loads moved = loads;
      for (std::ptrdiff_t taker = giver + direction; taker >= 0 && taker < stages; taker += direction) {
        moved.move_cut(std::max(taker, taker - direction), -direction);
        if (!moved.has_layers(giver)) break;
        if (moved.unevenness() < best.unevenness() * (1 - kRounding)) best = moved;
      }
    }
  }
  return best;
}

}  // namespace

Firsts balanced_cuts(const std::vector<double>& costs, const std::vector<int>& placement) {
  Loads loads(costs, placement, even_stages(costs, static_cast<int>(placement.size())));
  const bool ranks_are_stages = std::set(placement.begin(), placement.end()).size() == placement.size();
  while (!ranks_are_stages) {
    Loads better = best_neighbour(loads);
    if (better.firsts() == loads.firsts()) break;
    loads = std::move(better);
  }
  return loads.firsts();
}

}  // namespace braid::detail
