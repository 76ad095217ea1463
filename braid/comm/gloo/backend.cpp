#include <braid/base/error.h>
#include <braid/base/resource_limits.h>
#include <braid/comm/gloo/backend.h>
#include <braid/comm/rendezvous.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace braid::detail {

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Roster& roster, const std::string& key) {
  Session& session = *roster.session;
  // A connection to each member, and the threads that serve them, with a few files of their own.
  require_open_files(roster.size() + 6);
  require_threads(4);
  const auto connect = [store = session.store, address = session.address, key, rank = roster.rank,
                        size = roster.size()] {
    const auto options = c10d::ProcessGroupGloo::Options::create(kNeverTimeOut);
    options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(address));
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

}  // namespace braid::detail
