#pragma once

/// \file
/// The passes that turn a list of compute actions into a schedule that can run.

#include <braid/schedule/check.h>
#include <braid/schedule/schedule.h>

namespace braid::schedule {

/// Makes a schedule ready to run, and checks it. Throws a UsageError as `check` does.
///
/// A schedule without transfers gets a SEND and a RECV wherever adjacent stages are on different ranks. A stage
/// without FSDP's actions gets an UNSHARD before its first compute action, a RESHARD after its last, and, if the
/// schedule trains, a REDUCE_GRAD after its last B or W. Actions that the schedule has already stay in place, except
/// for transfers that could deadlock if each blocked its rank until the other end came to it: then all transfers are
/// placed anew. On a GPU any transfer may block in that way, since CUDA waits for an idle device to load a kernel or to
/// free memory.
Schedule compile(Schedule schedule);

/// Returns a schedule for evaluation: the forward actions of `schedule`, with the same placement and microbatches. The
/// result still needs `compile`.
Schedule forward_only(const Schedule& schedule);

}  // namespace braid::schedule
