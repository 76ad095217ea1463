#pragma once

#include "run/metrics.h"

#include <optional>
#include <set>
#include <vector>

namespace braid::train {

/// Finds a rank that holds the others up step after step, and not because it was given more to do.
class Stragglers {
 public:
  struct Finding {
    int rank = 0;
    int steps = 0;
    double slowdown = 0;  ///< The rank's time for a unit of work, over the median of the other ranks'.
  };

  /// Takes each step's loads. Returns a finding once for each rank.
  std::optional<Finding> observe(const std::vector<RankLoad>& ranks);

 private:
  Finding streak_;
  double seconds_ = 0;
  std::set<int> named_;
};

}  // namespace braid::train
