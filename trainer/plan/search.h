#pragma once

#include "plan/estimate.h"

#include <string>
#include <vector>

namespace braid::train {

struct Proposal {
  Estimate estimate;
  /// The arguments that give a job this layout, whatever its file says.
  std::vector<std::string> flags;
};

/// The fastest layouts of `parallel.auto` ranks that fit the machine's memory, best first. No two have the same degrees
/// and schedule. Keys that were set on the command line stay. Throws a UsageError if there is none.
std::vector<Proposal> search_layouts(const Model& model, const Config& config, const Machine& machine, size_t count);

/// "512 MB", "16.0 GB".
std::string describe_bytes(double bytes);

}  // namespace braid::train
