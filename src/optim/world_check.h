#pragma once

#include <braid/nn/parameter.h>

namespace braid::detail {

/// Throws a UsageError unless `world` has all ranks over which the parameters are sharded, and with `replicas_too` all
/// over which they are replicated.
void check_world_holds(const Parameters& parameters, const Group& world, bool replicas_too);

}  // namespace braid::detail
