#include "run/metrics.h"

#include <algorithm>
#include <numeric>

namespace braid::train {

double Metrics::balance_loss() const {
  double sum = 0;
  for (const BlockLoad& load : routed_blocks) sum += load.balance_loss;
  return sum / static_cast<double>(routed_blocks.size());
}

double Metrics::max_expert_load() const {
  double most = 0;
  for (const auto& [block, counts, balance_loss] : routed_blocks) {
    const int64_t all = std::max<int64_t>(std::reduce(counts.begin(), counts.end()), 1);
    most =
        std::max(most, static_cast<double>(std::ranges::max(counts) * std::ssize(counts)) / static_cast<double>(all));
  }
  return most;
}

}  // namespace braid::train
