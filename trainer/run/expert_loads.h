#pragma once

// From the ranks' routers to a step's metrics.

#include <braid/models/routing_log.h>

#include "job/job.h"
#include "run/metrics.h"

namespace braid::train {

/// The names of the model's routed blocks, in order.
std::vector<std::string> routed_blocks(const Model& model);

/// The name of a routed block's router.
inline std::string router_of(const std::string& block) { return block + ".mlp.gate"; }

/// Returns doubles on the device, with each routed block's counts and then its balance loss, or none for a dense model.
/// The ranks of `stages` have the blocks in their logs between them. The call is collective, and waits for no GPU.
at::Tensor collect_loads(const Model& model, const RoutingLog& log, const Group& stages);

/// Reads the result of `collect_loads`, which must be on the CPU.
std::vector<BlockLoad> block_loads(const Model& model, const at::Tensor& collected);

/// Whether the run's files get each expert's load in that step.
bool records_expert_loads(const Job& job, int64_t step);

}  // namespace braid::train
