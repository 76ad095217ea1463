#include "data/mixture.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace braid::data {
namespace {

/// A node of the tree: the sources from `first` up to `end`.
struct Sources {
  size_t middle() const { return (first + end) / 2; }

  /// How many of the node's first `count` samples go to its first half.
  int64_t in_first_half(int64_t count, const std::vector<int64_t>& sums) const {
    const int64_t all = std::max<int64_t>(sums[end] - sums[first], 1);
    return static_cast<int64_t>(((static_cast<__int128>(count) * (sums[middle()] - sums[first])) + (all / 2)) / all);
  }

  size_t first = 0;
  size_t end = 0;
};

void add_taken(Sources node, int64_t count, const std::vector<int64_t>& sums, std::vector<int64_t>& taken) {
  if (node.first + 1 == node.end) {
    taken[node.first] += count;
    return;
  }
  const int64_t first = node.in_first_half(count, sums);
  add_taken({node.first, node.middle()}, first, sums, taken);
  add_taken({node.middle(), node.end}, count - first, sums, taken);
}

}  // namespace

Interleaving Interleaving::of(std::span<const double> weights) {
  // Checkpoints hold the sums, so this never changes. 1 and 3, or 0.25 and 0.75, give the same sums.
  constexpr double kLargestShare = 0x1p32;
  const double largest = std::ranges::max(weights);
  Interleaving order{.sums = {0}, .taken = std::vector<int64_t>(weights.size())};
  for (const double weight : weights) {
    const int64_t share = std::llround(weight / largest * kLargestShare);
    order.sums.push_back(order.sums.back() + std::max<int64_t>(share, weight > 0 ? 1 : 0));
  }
  return order;
}

std::pair<size_t, int64_t> Interleaving::locate(int64_t cursor) const {
  Sources node{0, taken.size()};
  int64_t count = cursor - start;
  while (node.first + 1 < node.end) {
    const int64_t before = node.in_first_half(count, sums);
    const bool goes_first = node.in_first_half(count + 1, sums) > before;
    (goes_first ? node.end : node.first) = node.middle();
    count = goes_first ? before : count - before;
  }
  return {node.first, taken[node.first] + count};
}

std::vector<int64_t> Interleaving::taken_before(int64_t cursor) const {
  std::vector<int64_t> all = taken;
  add_taken({0, taken.size()}, cursor - start, sums, all);
  return all;
}

double Interleaving::share(size_t source) const {
  return static_cast<double>(sums[source + 1] - sums[source]) / static_cast<double>(sums.back());
}

void Mixture::set_shift(int64_t shift) {
  for (Samples& source : sources_) source.set_shift(shift);
}

Sample Mixture::read(int64_t cursor) const {
  const auto [source, taken] = order_.locate(cursor);
  return sources_[source].read(taken);
}

int64_t Mixture::token_count() const {
  return std::transform_reduce(sources_.begin(), sources_.end(), int64_t{0}, std::plus(),
                               std::mem_fn(&Samples::token_count));
}

int64_t Mixture::sample_count() const {
  return std::transform_reduce(sources_.begin(), sources_.end(), int64_t{0}, std::plus(),
                               std::mem_fn(&Samples::per_epoch));
}

int64_t Mixture::per_epoch() const {
  int64_t all = 0;
  for (size_t source = 0; source < sources_.size(); ++source)
    all += order_.share(source) > 0 ? sources_[source].per_epoch() : 0;
  return all;
}

}  // namespace braid::data
