#pragma once

/// \file
/// Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to their experts' ranks.

#include <braid/tensor_parallel/parallelize.h>

namespace braid {

/// The style of a module that runs all experts of a layer, such as `Experts`. Each rank keeps an `even_part` of the
/// experts, so the ranks need not divide their number. docs/expert-parallel.md has an example.
///
/// Every parameter of the module has the experts on dimension 0. The module's `forward` takes `rows`, sorted by expert,
/// and `counts`, int64 [experts], which says how many rows each expert has, as `ops::sort_by_expert` returns them. It
/// returns one row for each of `rows`. Any further inputs also have one row for each of `rows`, and travel with them.
///
/// Under the style, `forward` gets the rows of all ranks for this rank's experts, with the counts of those experts
/// alone, on the CPU. So `forward` must take the number of experts from `counts` or from its parameters. `forward`
/// always gets at least one row: a rank without any runs a row of zeros, whose result counts for nothing. Rows behind
/// the sum of `counts` stay on their rank, and give zeros.
///
/// The ranks hold different tokens, so `fully_shard` or `DataParallel` must follow, over ranks that include this group.
/// Both reduce an expert's gradient over the ranks that hold that expert. On a GPU, the host waits once in each call of
/// the module, for the counts.
struct ExpertParallel {
  static constexpr bool kSplitsTokens = true;  ///< Tells `parallelize` that the ranks hold different tokens.

  /// Cuts the parameters, and adds the hook with the two all-to-alls.
  void apply(const StyleSite& site) const;
};

}  // namespace braid
