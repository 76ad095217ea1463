#include <braid/base/error.h>
#include <braid/comm/gloo/backend.h>
#include <braid/comm/rendezvous.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace braid::detail {

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Roster& roster, const std::string& key) {
  Session& session = *roster.session;
  const auto options = c10d::ProcessGroupGloo::Options::create(session.backend_timeout());
  try {
    options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(session.address));
    return c10::make_intrusive<c10d::ProcessGroupGloo>(c10::make_intrusive<c10d::PrefixStore>(key, session.store),
                                                       roster.rank, roster.size(), options);
  } catch (const std::exception& error) {
    session.fail(Alarm::Kind::Loss,
                 fmt::format("rank {} cannot connect group '{}' with Gloo from {}, which needs its members and rank 0 "
                             "to be running and in reach: {}",
                             session.rank, roster.name, session.address, plain_message(error)));
  }
}

}  // namespace braid::detail
