#pragma once

/// \file
/// Blocking collectives for the work around training: reading settings, making folders, writing files. They exchange
/// strings of any length and any bytes, as PyTorch's `gather_object` and its relatives exchange objects. Every rank of
/// `group` must make the same call. What a rank other than rank 0 receives does not grow with the number of ranks.

#include <braid/comm/group.h>

#include <c10/util/FunctionRef.h>

#include <string>
#include <vector>

namespace braid {

/// Returns every rank's `text` on rank 0, in rank order, and an empty list on the other ranks.
std::vector<std::string> gather_text(const Group& group, const std::string& text);

/// Returns rank 0's `texts[r]` on rank r. Rank 0 passes one text for each rank; the other ranks' `texts` are not read.
std::string scatter_text(const Group& group, const std::vector<std::string>& texts);

/// Returns the `text` of rank `root` on every rank.
std::string broadcast_text(const Group& group, const std::string& text, int root = 0);

/// Runs `work` on every rank. If it throws on any rank, every rank throws the error of the lowest such rank, so that no
/// rank is left waiting in its next collective. A UsageError or a DamagedCheckpoint keeps its type, and any other
/// exception becomes an Error. `work` must not call a collective.
void run_on_all_ranks(const Group& group, c10::function_ref<void()> work);

/// Runs `work` on rank 0 while the other ranks wait. Every rank throws its error, as in `run_on_all_ranks`.
void run_on_rank_zero(const Group& group, c10::function_ref<void()> work);

/// Calls `run_on_rank_zero`, and returns the result of `work` on every rank.
std::string text_from_rank_zero(const Group& group, c10::function_ref<std::string()> work);

}  // namespace braid
