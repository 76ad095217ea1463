// The store has no authentication, so it must listen in as few places as will do. Where the other ranks are is known
// only once they have come. So they first meet at MASTER_ADDR and trade their addresses, and if rank 0's turns out to
// be another than the one that it listens on, the job moves to a new store there.

#include "comm/meeting.h"

#include <braid/error.h>

#include "comm/rendezvous.h"
#include "support/network.h"
#include "support/resource_limits.h"

#include <c10/util/Logging.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <algorithm>
#include <atomic>
#include <map>

namespace braid::detail {
namespace {

using StorePointer = c10::intrusive_ptr<c10d::Store>;

constexpr const char* kLoopback = "127.0.0.1";
/// What Debian and Ubuntu resolve a host's own name to, whichever address the other hosts know it by.
constexpr const char* kOwnNameOnDebian = "127.0.1.1";

struct StoreServer {
  StorePointer store;
  std::string address;
  int port = 0;
};

/// By their ports. They outlive their sessions, so that rank 0 may finish first, and a process may join again.
std::map<int, StoreServer>& store_servers() {
  static std::map<int, StoreServer> servers;
  return servers;
}

/// Serves on `listener` if there is one.
StorePointer open_store(Session& session, const std::string& address, int port, Descriptor listener) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(port);
  options.isServer = static_cast<bool>(listener);
  options.waitWorkers = false;
  options.timeout = kNeverTimeOut;
  if (listener) options.masterListenFd = listener.release();
  // It would warn on every rank of an address that has no name.
  const auto restore = c10::make_scope_exit([level = FLAGS_caffe2_log_level] { FLAGS_caffe2_log_level = level; });
  FLAGS_caffe2_log_level = std::max(FLAGS_caffe2_log_level, c10::GLOG_ERROR);
  try {
    return call_with_timeout(session, fmt::format("rank 0 to answer at {}:{}", address, port),
                             [=] { return c10::make_intrusive<c10d::TCPStore>(address, options); });
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    session.fail(
        options.isServer ? Alarm::Kind::Failure : Alarm::Kind::Loss,
        fmt::format("rank {} cannot open the store at {}:{}: {}", session.rank, address, port, plain_message(error)));
  }
}

std::string any_address_like(const std::string& address) {
  return address.find(':') == std::string::npos ? "0.0.0.0" : "::";
}

/// A `port` of 0 takes a free one.
StoreServer serve_store(Session& session, const std::string& address, int port) {
  if (const auto running = store_servers().find(port); running != store_servers().end()) return running->second;
  Descriptor listener = listen_on(*resolve(address, port));
  // The address is not this host's own, but one that is forwarded to it.
  if (!listener && errno == EADDRNOTAVAIL) listener = listen_on(*resolve(any_address_like(address), port));
  if (!listener) {
    throw UsageError("cannot listen on {}:{}: {}. Choose another MASTER_PORT", address, port, system_reason());
  }
  const auto [bound_address, bound_port] = bound_to(listener);
  return store_servers()[bound_port] = {open_store(session, bound_address, bound_port, std::move(listener)),
                                        bound_address, bound_port};
}

StorePointer reach_store(Session& session, const std::string& host, int port) {
  const Addresses addresses = resolve(host, port);
  Descriptor probe;
  if (!poll_until(session,
                  [&] { return static_cast<bool>(probe = connect_to(*addresses, std::chrono::seconds(2))); })) {
    session.time_out(fmt::format("rank 0 to listen on {}:{}", host, port));
  }
  return open_store(session, connected_to(probe), port, Descriptor());
}

/// Where rank 0 waits for the others, who look for it at `host`.
std::string meeting_address(const std::string& host, const Place& place, const std::string& interface) {
  std::string address = numeric_address(host);
  if (is_loopback(host) || !is_loopback(address)) return address;
  // A name that stands for loopback here may stand for any address of this host on the others.
  const bool others_elsewhere = place.spread == Place::Spread::SeveralHosts || address == kOwnNameOnDebian ||
                                (!interface.empty() && !is_loopback(address_of_interface(interface)));
  return others_elsewhere ? any_address_like(address) : address;
}

/// The address at which the other ranks can reach this one. Collective.
std::string agree_on_address(const Roster& job, const std::string& host, const std::string& interface) {
  std::string own = interface.empty() ? address_towards(host) : address_of_interface(interface);
  const auto all = exchange_in_store(job, "addresses", own);
  if (std::ranges::count(all, own) == std::ssize(all)) return kLoopback;
  // On rank 0's own host, its name often stands for a loopback address.
  const auto elsewhere = std::ranges::find_if_not(all, is_loopback);
  return interface.empty() && is_loopback(own) && elsewhere != all.end() ? address_towards(*elsewhere) : own;
}

/// Moves the job to a store at rank 0's address, unless `first`, which only rank 0 has, is there. Collective.
void move_store(const Roster& job, const std::string& prefix, const std::optional<StoreServer>& first) {
  Session& session = *job.session;
  std::optional<StoreServer> second;
  if (first && first->address != session.address) second = serve_store(session, session.address, 0);
  const std::string place =
      exchange_in_store(job, "store", second ? fmt::format("{} {}", second->port, second->address) : "").front();
  if (place.empty()) return;
  session.store = c10::make_intrusive<c10d::PrefixStore>(
      prefix, second ? second->store : reach_store(session, place.substr(place.find(' ') + 1), std::stoi(place)));
  exchange_in_store(job, "moved", "");
  if (first) store_servers().erase(first->port);
}

}  // namespace

void meet(const Place& place, const std::shared_ptr<Session>& session) {
  // torchrun's agent hosts the store itself, and keeps it across restarts. A process may also join more than once.
  const bool agent_serves = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  static std::atomic<int> joins = 0;
  const std::string prefix = fmt::format("braid/{}/{}", variable("TORCHELASTIC_RESTART_COUNT"), joins++);
  const std::string host = place.spread == Place::Spread::OneHost && !agent_serves ? kLoopback : place.address;
  const std::string interface =
      session->options.interface.empty() ? variable("GLOO_SOCKET_IFNAME") : session->options.interface;

  // Rank 0 has two connections to each rank, and a store's server needs a dozen files for itself.
  require_open_files(place.rank == 0 ? (2 * place.size) + 14 : 8);
  require_threads(2);
  std::optional<StoreServer> server;
  if (place.rank == 0 && !agent_serves) {
    server = serve_store(*session, meeting_address(host, place, interface), place.port);
  }
  session->store =
      c10::make_intrusive<c10d::PrefixStore>(prefix, server ? server->store : reach_store(*session, host, place.port));
  claim_rank(*session);
  try {
    session->address = agree_on_address(whole_job(session), host, interface);
  } catch (const Error& error) {
    if (!server || is_loopback(host) || !is_loopback(server->address)) throw;
    throw Error(
        "{}. Rank 0 listens only on {}, which MASTER_ADDR '{}' stands for on its host. If ranks are on other hosts, "
        "give a numeric address, or name the network interface in GLOO_SOCKET_IFNAME",
        error.what(), server->address, host);
  }
  if (!agent_serves) move_store(whole_job(session), prefix, server);
}

}  // namespace braid::detail
