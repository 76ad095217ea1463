#pragma once

#include "pipeline/ownership.h"

#include <map>

namespace braid::detail {

/// For each set of a pipeline's ranks that hold a weight together, their group.
using TieGroups = std::map<std::vector<int>, Group>;

/// Brings the ranks' tensors in line with a pipeline's stages, before the pipeline's first step, and again after
/// another pipeline has trained. The call is collective.
///
/// A tensor that another rank has trained under an earlier pipeline is fetched from that rank. A weight that several
/// ranks hold gets the value that it has on the first of them. If the pipeline `trains`, that weight becomes replicated
/// over those ranks, with a partial gradient, in place of any tie that it had.
///
/// Returns this rank's members that it has fetched. Returns nothing if no rank has fetched any.
std::optional<std::vector<Ownership::Member>> connect_parameters(const Ownership& ownership, const Group& group,
                                                                 bool trains, TieGroups& groups);

}  // namespace braid::detail
