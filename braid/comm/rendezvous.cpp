#include <braid/base/descriptor.h>
#include <braid/base/error.h>
#include <braid/comm/rendezvous.h>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <map>
#include <memory>
#include <thread>

namespace braid::detail {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Addresses resolve(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found); code != 0) {
    throw UsageError("MASTER_ADDR is '{}', which has no address: {}", host, gai_strerror(code));
  }
  return {found, freeaddrinfo};
}

/// Tries `ready` at growing intervals, and returns false if the session's timeout passes first. LibTorch's own waits
/// retry only after half a second, and fill stderr when they time out.
template <typename Ready>
bool poll_until(const Session& session, const Ready& ready) {
  const auto deadline = session.deadline();
  for (std::chrono::microseconds pause(50); !ready(); pause = std::min(pause * 3 / 2, decltype(pause)(20'000))) {
    session.throw_if_aborted();
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

bool accepts_connections(const addrinfo* addresses) {
  for (const addrinfo* address = addresses; address != nullptr; address = address->ai_next) {
    const Descriptor probe(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval patience{.tv_sec = 2, .tv_usec = 0};
    setsockopt(probe.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    if (::connect(probe.get(), address->ai_addr, address->ai_addrlen) == 0) return true;
  }
  return false;
}

Descriptor listen_on(const addrinfo& address, const std::string& host, int port) {
  Descriptor listener(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int yes = 1;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  if (bind(listener.get(), address.ai_addr, address.ai_addrlen) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    throw UsageError("cannot listen on {}:{}: {}. Choose another MASTER_PORT", host, port, system_reason());
  }
  return listener;
}

}  // namespace

bool is_loopback(const std::string& host) {
  in_addr address{};
  if (inet_pton(AF_INET, host.c_str(), &address) == 1) return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET;
  return host == "localhost" || host == "::1";
}

c10::intrusive_ptr<c10d::Store> open_store(Session& session, const std::string& host, int port, bool serve) {
  const std::string name = host == "localhost" ? "127.0.0.1" : host;
  const Addresses addresses = resolve(name, port);
  // A process that joins again finds its own server still there.
  static std::map<int, c10::intrusive_ptr<c10d::Store>> servers;
  if (serve && servers.contains(port)) return servers[port];
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(port);
  options.isServer = serve;
  options.waitWorkers = false;
  // Our own waits keep the timeout. Too short a one would make the store fail to reach itself, with a stack dump.
  options.timeout = std::max<std::chrono::milliseconds>(
      std::chrono::ceil<std::chrono::milliseconds>(session.options.timeout), std::chrono::seconds(5));
  if (serve && is_loopback(name)) options.masterListenFd = listen_on(*addresses, host, port).release();
  if (!serve && !poll_until(session, [&] { return accepts_connections(addresses.get()); })) {
    throw Error("rank {} timed out after {:g} s waiting for rank 0 to listen on {}:{}", session.rank,
                session.options.timeout.count(), host, port);
  }
  try {
    const auto store = c10::make_intrusive<c10d::TCPStore>(name, options);
    if (serve) servers[port] = store;
    return store;
  } catch (const std::exception& error) {
    if (!serve) session.yield_to_cause();
    throw Error("rank {} cannot open the store at {}:{}: {}", session.rank, host, port, plain_message(error));
  }
}

std::vector<std::string> exchange_in_store(const Roster& roster, const std::string& key, const std::string& text) {
  Session& session = *roster.session;
  c10d::Store& store = *session.store;
  const auto key_of = [&](int rank) { return fmt::format("{}/{}", key, rank); };
  std::vector<std::string> keys(roster.size());
  for (int rank = 0; rank < roster.size(); ++rank) keys[rank] = key_of(rank);

  std::vector<int> missing;
  try {
    store.set(keys[roster.rank], text);
    if (!poll_until(session, [&] { return store.check(keys); })) {
      for (int rank = 0; rank < roster.size(); ++rank) {
        if (!store.check({keys[rank]})) missing.push_back(rank);
      }
    }
    if (missing.empty()) {
      std::vector<std::string> texts;
      for (const auto& bytes : store.multiGet(keys)) texts.emplace_back(bytes.begin(), bytes.end());
      return texts;
    }
  } catch (const c10::Error& error) {
    session.yield_to_cause();
    throw Error("rank {} lost the store, which rank 0 hosts, while joining the job: {}", session.rank,
                plain_message(error));
  }
  throw Error("rank {} timed out after {:g} s waiting for {} to join the job", session.rank,
              session.options.timeout.count(), roster.describe(missing));
}

std::string plain_message(const std::exception& error) {
  const auto* from_c10 = dynamic_cast<const c10::Error*>(&error);
  std::string_view text = from_c10 != nullptr ? from_c10->what_without_backtrace() : error.what();
  text = text.substr(0, text.find('\n'));
  if (const size_t end = text.find("] "); text.starts_with('[') && end != std::string_view::npos) {
    text.remove_prefix(end + 2);
  }
  return std::string(text.substr(0, text.find(". ")));
}

}  // namespace braid::detail
