#pragma once

#include "comm/session.h"
#include "support/resource_limits.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <future>
#include <string>
#include <thread>
#include <vector>

namespace braid::detail {

/// Tries `ready` at growing intervals, and returns false if the session's timeout passes first. LibTorch's own waits
/// retry only after half a second, and fill stderr when they time out.
bool poll_until(const Session& session, const std::function<bool()>& ready);

/// Holds back LibTorch's warnings while any instance exists, unless the user has chosen another log level. The store
/// warns of each address that has no name, and prints a stack dump before it throws for a lost connection.
class NoTorchWarnings {
 public:
  NoTorchWarnings();
  NoTorchWarnings(const NoTorchWarnings&) = delete;
  NoTorchWarnings& operator=(const NoTorchWarnings&) = delete;
  ~NoTorchWarnings();
};

/// Returns the result of `call`, which may block inside LibTorch for as long as another rank is stalled. If that lasts
/// for the session's timeout, this throws an Error that names what is `awaited`, and leaves the call behind in its
/// thread. So `call` owns all that it uses.
template <typename Call>
auto call_with_timeout(Session& session, const std::string& awaited, Call call) {
  std::packaged_task<decltype(call())()> task([call = std::move(call)] {
    const NoTorchWarnings quiet;
    return call();
  });
  auto result = task.get_future();
  std::thread thread(std::move(task));
  const auto leave_behind = c10::make_scope_exit([&] {
    if (thread.joinable()) thread.detach();
  });
  // Connecting may take longer than a very short timeout allows, with no rank to blame.
  const auto deadline = std::max(session.deadline(), RunningClock::now() + std::chrono::seconds(5));
  while (result.wait_for(kWatchInterval) != std::future_status::ready) {
    session.throw_if_aborted();
    if (RunningClock::now() <= deadline) continue;
    // LibTorch also hangs, with no rank to blame, if it could start only some of its threads.
    require_threads(1);
    session.time_out(awaited);
  }
  thread.join();
  return result.get();
}

/// Returns a prefix for the job's keys, which no earlier attempt has used, in a store that outlives the ranks.
/// Collective.
std::string agree_on_attempt(const Roster& job);

/// Throws a UsageError if another process has this rank, or is in a job of another size.
void claim_rank(Session& session);

/// Whether a process has claimed this rank in the session's store. True also if the store has gone.
bool is_rank_claimed(Session& session);

inline constexpr const char* kToJoin = "to join the job";

/// What rank 0 makes of all ranks' texts.
using Decision = std::function<std::string(const std::vector<std::string>& texts)>;

/// Each rank of `roster` gives rank 0 a text through the store, under a `key` that is used only once, and all get what
/// rank 0 decides. The store's work is linear in the number of ranks. If ranks do not come in time, the error says that
/// they were awaited for `purpose`. Rank 0 calls `meanwhile` again and again until they have come.
std::string decide_in_store(const Roster& roster, const std::string& key, const std::string& text,
                            const Decision& decide, const std::string& purpose = kToJoin,
                            const std::function<void()>& meanwhile = nullptr);

/// The same, as a barrier.
void meet_in_store(const Roster& roster, const std::string& key, const std::string& purpose = kToJoin,
                   const std::function<void()>& meanwhile = nullptr);

/// The same, for a small job: every rank gets all the texts.
std::vector<std::string> exchange_in_store(const Roster& roster, const std::string& key, const std::string& text);

/// The first line of an error from LibTorch, without the source location and the stack that come with it.
std::string plain_message(const std::exception& error);

}  // namespace braid::detail
