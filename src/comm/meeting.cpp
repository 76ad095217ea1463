// The store has no authentication, so it must listen in as few places as will do. Where the other ranks are is known
// only once they have come. So they first meet at MASTER_ADDR and trade their addresses, and if rank 0's turns out to
// be another than the one that it listens on, the job moves to a new store there.

#include "comm/meeting.h"

#include <braid/error.h>

#include "comm/rendezvous.h"
#include "support/network.h"
#include "support/resource_limits.h"

#include <nlohmann/json.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <resolv.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

namespace braid::detail {
namespace {

using StorePointer = c10::intrusive_ptr<c10d::Store>;

constexpr const char* kLoopback = "127.0.0.1";
/// What Debian and Ubuntu resolve a host's own name to, whichever address the other hosts know it by.
constexpr const char* kOwnNameOnDebian = "127.0.1.1";

constexpr std::chrono::seconds kConnectPatience{2};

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

/// For the calling thread. c10d looks up the name of the store's numeric address, only for its log. A name server drops
/// some of a large job's queries, and each of those holds the job up for five seconds.
void ask_no_name_server() {
  res_init();
  _res.retry = 0;
}

/// Serves on `listener` if there is one.
StorePointer open_store(Session& session, const std::string& address, int port, Descriptor listener) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(port);
  options.isServer = static_cast<bool>(listener);
  options.waitWorkers = false;
  options.timeout = kNeverTimeOut;
  if (listener) options.masterListenFd = listener.release();
  try {
    return call_with_timeout(session, fmt::format("rank 0 to answer at {}:{}", address, port), [=] {
      ask_no_name_server();
      return c10::make_intrusive<c10d::TCPStore>(address, options);
    });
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

/// Looks for a listener on each of `hosts` but the first, one at each call. Rank 0 is nearly always on the first and
/// merely late, so a large job's ranks do not begin this search at once.
class HostSearch {
 public:
  HostSearch(const std::vector<std::string>& hosts, int port) : hosts_(hosts), port_(port) {}

  /// Returns a connection, and the name of its host in `found`. Returns none if this call's host does not answer.
  Descriptor try_next(std::string& found) {
    if (hosts_.size() == 1 || RunningClock::now() < start_) return Descriptor();
    const std::string& host = hosts_[1 + (tries_++ % (hosts_.size() - 1))];
    try {
      Descriptor probe = connect_to(*resolve(host, port_), kConnectPatience);
      if (probe) found = host;
      return probe;
    } catch (const UsageError&) {
      return Descriptor();  // Only the name of rank 0's host needs to resolve.
    }
  }

 private:
  const std::vector<std::string>& hosts_;
  int port_;
  RunningClock::time_point start_ = RunningClock::now() + std::chrono::seconds(2);
  size_t tries_ = 0;
};

/// Returns the store that listens on one of `hosts`, and that host.
std::pair<StorePointer, std::string> reach_store(Session& session, const std::vector<std::string>& hosts, int port) {
  std::string host = hosts.front();
  const Addresses addresses = resolve(host, port);
  HostSearch search(hosts, port);
  Descriptor probe;
  const auto connects = [&] {
    return (probe = connect_to(*addresses, kConnectPatience)) || (probe = search.try_next(host));
  };
  if (!poll_until(session, connects)) {
    session.time_out(fmt::format("rank 0 to listen on {}:{}{}", host, port,
                                 hosts.size() > 1 ? ", or on another host of the step" : ""));
  }
  return {open_store(session, connected_to(probe), port, Descriptor()), host};
}

/// Where rank 0 waits for the others, who look for it at `host`. `named` has the addresses of the named interfaces.
std::string meeting_address(const std::string& host, const Place& place, const std::vector<std::string>& named) {
  std::string address = numeric_address(host);
  if (is_loopback(host) || !is_loopback(address)) return address;
  // A name that stands for loopback here may stand for any address of this host on the others.
  const bool others_elsewhere = place.spread == Place::Spread::SeveralHosts || address == kOwnNameOnDebian ||
                                !std::ranges::all_of(named, is_loopback);
  return others_elsewhere ? any_address_like(address) : address;
}

/// What rank 0 makes of all ranks' addresses.
struct AddressVerdict {
  bool are_same = false;
  std::string first_not_loopback;
  std::string error;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AddressVerdict, are_same, first_not_loopback, error)

/// Each of `texts` is a rank's number of interfaces and its first address, with a space between them.
AddressVerdict compare_addresses(const std::vector<std::string>& texts) {
  const auto count = [](const std::string& text) { return text.substr(0, text.find(' ')); };
  const auto address = [](const std::string& text) { return text.substr(text.find(' ') + 1); };
  if (std::ranges::count(texts, address(texts.front()), address) == std::ssize(texts)) return {.are_same = true};
  if (const auto odd = std::ranges::adjacent_find(texts, std::not_equal_to(), count); odd != texts.end()) {
    return {.error = fmt::format(
                "rank {} is given {} network interfaces, but rank {} is given {}; name as many on every host",
                odd - texts.begin(), count(*odd), odd - texts.begin() + 1, count(*std::next(odd)))};
  }
  const auto elsewhere = std::ranges::find_if_not(texts, is_loopback, address);
  return {.first_not_loopback = elsewhere == texts.end() ? "" : address(*elsewhere)};
}

/// The prefix of a job's keys in rank 0's store, by the number of jobs that the process has joined before.
std::string join_prefix(int earlier_joins) { return fmt::format("braid/{}", earlier_joins); }

/// Moves the job to a store at rank 0's address, unless `first`, which only rank 0 has, is there. Collective.
void move_store(const Roster& job, const std::string& prefix, const std::optional<StoreServer>& first) {
  Session& session = *job.session;
  std::optional<StoreServer> second;
  if (first && first->address != session.address) second = serve_store(session, session.address, 0);
  const std::string place = decide_in_store(job, "store", "", [&](const auto& /*texts*/) {
    return second ? fmt::format("{} {}", second->port, second->address) : "";
  });
  if (place.empty()) return;
  session.store = c10::make_intrusive<c10d::PrefixStore>(
      prefix,
      second ? second->store : reach_store(session, {place.substr(place.find(' ') + 1)}, std::stoi(place)).first);
  meet_in_store(job, "moved");
  if (first) store_servers().erase(first->port);
}

/// A rank that has restarted by itself may find the store of the failed attempt, whose rank 0 is still saving.
void outwait_failed_attempt(Session& session, const std::vector<std::string>& hosts, int port) {
  const auto deadline = session.deadline();
  const auto is_new = [&] {
    try {
      session.store = c10::make_intrusive<c10d::PrefixStore>(join_prefix(0), reach_store(session, hosts, port).first);
    } catch (const Error&) {
      if (RunningClock::now() > deadline) throw;
      return false;  // The old store has gone while this rank was connecting.
    }
    if (!is_rank_claimed(session)) return true;
    std::this_thread::sleep_for(RunningClock::kReadEvery);
    return false;
  };
  if (!poll_until(session, is_new)) session.time_out("rank 0 to restart");
}

void require_room_for_store(const Session& session) {
  // Rank 0 has two connections to each rank, and a store's server needs a dozen files for itself.
  require_open_files(session.rank == 0 ? (2 * session.size) + 14 : 8);
  require_threads(2);
}

}  // namespace

void agree_on_addresses(const Roster& job, const std::string& host, const std::vector<std::string>& named) {
  Session& session = *job.session;
  const std::string own = named.empty() ? address_towards(host) : named.front();
  const auto decide = [](const auto& texts) { return nlohmann::json(compare_addresses(texts)).dump(); };
  const std::string text = fmt::format("{} {}", std::max<size_t>(named.size(), 1), own);
  const auto [are_same, elsewhere, error] =
      nlohmann::json::parse(decide_in_store(job, "addresses", text, decide)).get<AddressVerdict>();
  if (!error.empty()) throw UsageError("{}", error);
  if (are_same) {
    session.address = kLoopback;
    return;
  }
  // On rank 0's own host, its name often stands for a loopback address.
  session.address = named.empty() && is_loopback(own) && !elsewhere.empty() ? address_towards(elsewhere) : own;
  if (named.size() > 1) session.further_addresses.assign(named.begin() + 1, named.end());
}

std::vector<std::string> named_addresses(const InitOptions& options) {
  return addresses_of_interfaces(options.interface.empty() ? variable("GLOO_SOCKET_IFNAME") : options.interface);
}

// One server for each address serves all jobs of this process, so that joining again costs no further thread or port.
int serve_store_at(Session& session, const std::string& address) {
  static std::mutex mutex;
  static std::map<std::pair<pid_t, std::string>, int> ports;
  require_room_for_store(session);
  const std::scoped_lock lock(mutex);
  int& port = ports[{getpid(), address}];
  return port = serve_store(session, address, port).port;
}

void meet_at(const std::string& address, int port, const std::shared_ptr<Session>& session) {
  if (session->rank != 0) require_room_for_store(*session);
  session->store = c10::make_intrusive<c10d::PrefixStore>(session->key, reach_store(*session, {address}, port).first);
  agree_on_addresses(whole_job(session), address, named_addresses(session->options));
}

void meet(const Place& place, const std::shared_ptr<Session>& session) {
  // torchrun's agent hosts the store itself, and keeps it across restarts.
  const bool agent_serves = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  const auto hosts =
      place.spread == Place::Spread::OneHost && !agent_serves ? std::vector<std::string>{kLoopback} : place.addresses;
  const std::vector<std::string> named = named_addresses(session->options);
  require_room_for_store(*session);
  std::optional<StoreServer> server;
  std::string host = hosts.front();
  if (place.rank == 0 && !agent_serves) {
    server = serve_store(*session, meeting_address(host, place, named), place.port);
    session->store = server->store;
  } else {
    if (!variable(kRestartVariable).empty()) outwait_failed_attempt(*session, hosts, place.port);
    std::tie(session->store, host) = reach_store(*session, hosts, place.port);
  }
  // A process may join more than once.
  static std::atomic<int> joins = 0;
  const std::string prefix = agent_serves ? agree_on_attempt(whole_job(session)) : join_prefix(joins++);
  session->store = c10::make_intrusive<c10d::PrefixStore>(prefix, session->store);
  claim_rank(*session);
  try {
    agree_on_addresses(whole_job(session), host, named);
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
