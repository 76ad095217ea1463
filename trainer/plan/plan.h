#pragma once

#include <braid/comm/group.h>

#include "job/job.h"

namespace braid::train {

/// `config`, in the best layout for the ranks of `world` if `parallel.auto` asks for that. Collective.
Config with_planned_layout(const Config& config, const Group& world);
/// `config` with the simplest layout in place of one that is yet to be planned, so that the rest can be checked.
Config without_planned_layout(Config config);

/// Throws a UsageError if the job cannot fit in this host's memory.
void check_memory(const Job& job);

/// Has rank 0 warn if the job seems not to fit on some host or GPU. Collective.
void warn_if_short_of_memory(const Job& job, const Group& world);

}  // namespace braid::train
