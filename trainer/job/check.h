#pragma once

#include "config/config.h"
#include "hub/model.h"

namespace braid::train {

/// Whether the job computes on GPUs. Throws a UsageError if its keys ask for GPUs that it cannot have.
bool uses_gpus(const Config& config);

/// Throws a UsageError if the job's keys contradict each other. Opens neither the model nor the data.
void check_settings(const Config& config);

/// Throws a UsageError, with the arithmetic, if the model cannot run with the degrees of context and expert
/// parallelism.
void check_degrees(const Config& config, const Model& model);

}  // namespace braid::train
