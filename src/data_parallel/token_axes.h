#pragma once

// Context and expert parallelism give the ranks of a group different tokens. Such a group is a *token axis* of the
// model's parameters, and data parallelism has to include it. A parameter that is cut along a token axis, as an expert
// is, already gets its gradient from the tokens of all those ranks, so it is reduced only over the rest.

#include <braid/data_parallel/fully_shard.h>

#include <vector>

namespace braid::detail {

/// Parameters that are cut along the same token axis, and so are reduced over the same ranks.
struct ReductionSet {
  Group cut_over;  ///< A group of one for the parameters that no token axis cuts.
  Parameters parameters;
};

/// Returns the sets, of which the first is that of the uncut parameters, and may be empty. Throws a UsageError if
/// `axes` lack a rank of a token axis.
std::vector<ReductionSet> reduction_sets(const Parameters& parameters, const DataAxes& axes);

/// The ranks of `group` that hold the same part of a parameter that is `cut_over` a token axis. The call is collective.
Group holders_in(const Group& group, const Group& cut_over);

}  // namespace braid::detail
