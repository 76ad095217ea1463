#pragma once

#include <braid/comm/group.h>

#include "config/config.h"

namespace braid::train {

/// `config`, in the best layout for the ranks of `world` if `parallel.auto` asks for that. Collective.
Config with_planned_layout(const Config& config, const Group& world);
/// `config` with the simplest layout in place of one that is yet to be planned, so that the rest can be checked.
Config without_planned_layout(Config config);

}  // namespace braid::train
