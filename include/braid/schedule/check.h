#pragma once

/// \file
/// Proves that a schedule is complete and cannot deadlock.

#include <braid/schedule/schedule.h>

namespace braid::schedule {

/// Proves that a schedule is complete and cannot deadlock, or throws a UsageError that names a rank and an action.
/// A schedule may leave out all transfers, and a stage's UNSHARD, RESHARD and REDUCE_GRAD: `compile` adds them.
///
/// The rules for transfers are NCCL's. A rank posts a SEND or a RECV without blocking; a compute action waits for the
/// RECV that feeds it. All transfers between two ranks, in both directions, form one queue at each end, with no tags
/// and no buffering: a transfer completes only when it heads both queues.
void check(const Schedule& schedule);

}  // namespace braid::schedule
