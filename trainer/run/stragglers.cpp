#include "run/stragglers.h"

#include <algorithm>
#include <functional>

namespace braid::train {
namespace {

/// A rank's figure over the median of the others'.
template <typename Figure>
double over_median(const std::vector<RankLoad>& ranks, int rank, const Figure& figure) {
  std::vector<double> others(ranks.size());
  std::ranges::transform(ranks, others.begin(), figure);
  const double own = others[rank];
  others.erase(others.begin() + rank);
  const auto middle = others.begin() + (std::ssize(others) / 2);
  std::ranges::nth_element(others, middle);
  return own / *middle;
}

}  // namespace

std::optional<Stragglers::Finding> Stragglers::observe(const std::vector<RankLoad>& ranks) {
  constexpr double kSlow = 1.5;
  constexpr int kLeastSteps = 10;
  constexpr double kLeastSeconds = 2;
  if (ranks.size() < 2) return std::nullopt;

  const auto rank = static_cast<int>(std::ranges::max_element(ranks, {}, &RankLoad::busy_seconds) - ranks.begin());
  const double slowdown = over_median(ranks, rank, [](const RankLoad& load) { return load.busy_seconds / load.work; });
  const bool slow = slowdown > kSlow && over_median(ranks, rank, &RankLoad::busy_seconds) > kSlow;
  if (!slow || rank != streak_.rank) {
    streak_ = {.rank = rank};
    seconds_ = 0;
  }
  if (!slow) return std::nullopt;
  streak_.slowdown += (slowdown - streak_.slowdown) / ++streak_.steps;
  seconds_ += ranks[rank].busy_seconds;
  if (streak_.steps < kLeastSteps || seconds_ < kLeastSeconds || !named_.insert(rank).second) return std::nullopt;
  return streak_;
}

}  // namespace braid::train
