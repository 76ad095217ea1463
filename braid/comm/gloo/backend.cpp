#include <braid/base/error.h>
#include <braid/comm/gloo/backend.h>
#include <braid/comm/rendezvous.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <cstdlib>

namespace braid::detail {
namespace {

auto gloo_device(const Session& session) {
  const char* chosen = std::getenv("GLOO_SOCKET_IFNAME");
  if (chosen == nullptr || *chosen == '\0') {
    return session.loopback ? c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1")
                            : c10d::ProcessGroupGloo::createDefaultDevice();
  }
  try {
    return c10d::ProcessGroupGloo::createDeviceForInterface(chosen);
  } catch (const std::exception&) {
    throw UsageError("GLOO_SOCKET_IFNAME is '{}', but must name one network interface that has an address", chosen);
  }
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Roster& roster, const std::string& key) {
  Session& session = *roster.session;
  // Gloo's own timeout comes second, since its message names neither the group nor the operation.
  const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(session.options.timeout + 10 * kWatchInterval);
  const auto options = c10d::ProcessGroupGloo::Options::create(timeout);
  options->devices.push_back(gloo_device(session));
  try {
    return c10::make_intrusive<c10d::ProcessGroupGloo>(c10::make_intrusive<c10d::PrefixStore>(key, session.store),
                                                       roster.rank, roster.size(), options);
  } catch (const std::exception& error) {
    session.yield_to_cause();
    throw Error("rank {} cannot connect group '{}' with Gloo, which needs its members and rank 0 to be running: {}",
                session.rank, roster.name, plain_message(error));
  }
}

}  // namespace braid::detail
