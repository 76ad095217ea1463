#include "comm/gloo/backend.h"

#include <braid/error.h>

#include "comm/rendezvous.h"
#include "support/resource_limits.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <csignal>
#include <mutex>

namespace braid::detail {
namespace {

/// Gloo writes to its sockets without MSG_NOSIGNAL, so the loss of a peer would kill this rank instead of throwing.
/// Unlike SIG_IGN, a handler is not passed on to the programs that this process starts.
void survive_broken_pipes() {
  struct sigaction action{};
  if (sigaction(SIGPIPE, nullptr, &action) == 0 && action.sa_handler == SIG_DFL) std::signal(SIGPIPE, [](int) {});
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Roster& roster, const std::string& key,
                                                    const c10::intrusive_ptr<c10d::Store>& lazy_store) {
  Session& session = *roster.session;
  // A connection to each member, and the threads that serve them, with a few files of their own.
  const auto interfaces = 1 + static_cast<int>(session.further_addresses.size());
  require_open_files(interfaces * (roster.size() + 6));
  require_threads(3 + interfaces);
  survive_broken_pipes();
  const bool lazy = roster.is_large();
  const auto connect = [store = lazy ? lazy_store : session.store, lazy, address = session.address,
                        further = session.further_addresses, key, rank = roster.rank, size = roster.size()] {
    const auto options = c10d::ProcessGroupGloo::Options::create(kNeverTimeOut);
    options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(address, lazy));
    for (const std::string& other : further)
      options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(other, lazy));
    return c10::make_intrusive<c10d::ProcessGroupGloo>(c10::make_intrusive<c10d::PrefixStore>(key, store), rank, size,
                                                       options);
  };
  std::vector<int> others = roster.world_ranks;
  std::erase(others, session.rank);
  try {
    return call_with_timeout(
        session, fmt::format("{} to connect group '{}' with Gloo", describe_ranks(others), roster.name), connect);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    session.fail(Alarm::Kind::Loss,
                 fmt::format("rank {} cannot connect group '{}' with Gloo from {}, which needs its members and rank 0 "
                             "to be running and in reach: {}",
                             session.rank, roster.name, session.address, plain_message(error)));
  }
}

// The lock spans all groups, because they share c10d's flight recorder, and LibTorch 2.11 adds a group to the recorder
// without a lock. Gloo only queues a collective here, so no thread holds the lock while it waits for a peer. A transfer
// is not recorded, and in a lazy group it may wait here until the peer connects.
std::vector<Call> start_gloo_calls(c10d::Backend& backend, const Request& request) {
  if (is_transfer(request.operation)) return start_calls(backend, request);
  static std::mutex starting;
  const std::scoped_lock lock(starting);
  return start_calls(backend, request);
}

}  // namespace braid::detail
