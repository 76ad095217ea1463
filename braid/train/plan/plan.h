#pragma once

#include <braid/comm/group.h>
#include <braid/train/job.h>

namespace braid::train {

/// `config`, in the best layout for the ranks of `world` if `parallel.auto` asks for that. Collective.
Config with_planned_layout(const Config& config, const Group& world);

/// Throws a UsageError if the job cannot fit in this host's memory, and warns if it seems not to.
void check_memory(const Job& job);

}  // namespace braid::train
