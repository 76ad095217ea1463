#pragma once

#include <braid/comm/group.h>

#include "config/config.h"

namespace braid::train {

/// Collective. Has each rank check its GPU's kernels, and fills `Config::gpus` from what the ranks' GPUs report. A
/// kernel that cannot be used becomes a notice. Throws a UsageError on all ranks if they could not run the same
/// kernels.
Config with_gpus(Config config, const Group& world);

}  // namespace braid::train
