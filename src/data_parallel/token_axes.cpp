#include "data_parallel/token_axes.h"

#include "nn/parameter_state.h"

#include <algorithm>

namespace braid::detail {
namespace {

int members_in(const Group& group, const Group& axis) {
  int members = 0;
  for (int rank = 0; rank < axis.size(); ++rank) members += group.includes(axis, rank) ? 1 : 0;
  return members;
}

void check_included(const Parameter& parameter, const Group& axis, const DataAxes& axes) {
  if (members_in(axes.replicate, axis) * members_in(axes.shard, axis) == axis.size()) return;
  throw UsageError(
      "the ranks of '{0}' hold different tokens, so the gradient of '{1}' must be reduced over them, but data "
      "parallelism lacks some of them; give it a group that includes '{0}', such as mesh[{{\"dp\", \"{0}\"}}]",
      axis.name(), parameter.name());
}

}  // namespace

std::vector<ReductionSet> reduction_sets(const Parameters& parameters, const DataAxes& axes) {
  std::vector<ReductionSet> sets(1);
  std::vector<Group> checked;
  for (const Parameter& parameter : parameters) {
    for (const Group& axis : state_of(parameter).token_axes) {
      if (std::ranges::count(checked, axis) == 0) check_included(parameter, checked.emplace_back(axis), axes);
    }
    const Group& cut_over = state_of(parameter).cut_over;
    const auto known = std::ranges::find(sets, cut_over, &ReductionSet::cut_over);
    (known == sets.end() ? sets.emplace_back(ReductionSet{cut_over}) : *known).parameters.push_back(parameter);
  }
  return sets;
}

Group holders_in(const Group& group, const Group& cut_over) {
  return cut_over.size() == 1 ? group
                              : group.split(cut_over.rank(), fmt::format("{}/{}", group.name(), cut_over.name()));
}

}  // namespace braid::detail
