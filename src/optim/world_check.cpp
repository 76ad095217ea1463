#include "optim/world_check.h"

#include <braid/error.h>

#include <algorithm>

namespace braid::detail {

void check_world_holds(const Parameters& parameters, const Group& world, bool replicas_too) {
  std::vector<Group> checked;
  for (const Parameter& parameter : parameters) {
    for (const Placement& on : parameter.placements()) {
      if ((!on.sharded && !replicas_too) || std::ranges::count(checked, on.group) > 0) continue;
      checked.push_back(on.group);
      for (int rank = 0; rank < on.group.size(); ++rank) {
        if (world.includes(on.group, rank)) continue;
        throw UsageError("'{}' is {} over group '{}', of which group '{}' lacks rank {}; pass the group of all ranks",
                         parameter.name(), on.sharded ? "sharded" : "replicated", on.group.name(), world.name(), rank);
      }
    }
  }
}

}  // namespace braid::detail
