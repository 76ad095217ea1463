#include "support/network.h"

#include "support/choices.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>
#include <sstream>
#include <tuple>

namespace braid::detail {
namespace {

std::pair<std::string, int> numeric(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{'0'};
  getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6), host.data(),
              host.size(), port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), std::stoi(port.data())};
}

std::string address_of_interface(std::string_view name) {
  std::vector<std::string> names;
  for (const auto& [interface, address] : interface_addresses()) {
    if (interface == name) return address;
    if (std::ranges::count(names, interface) == 0) names.push_back(interface);
  }
  throw UsageError("host '{}' has no network interface '{}' with an address; {}", host_name(), name,
                   suggest(name, names));
}

}  // namespace

Addresses resolve(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found); code != 0) {
    if (code == EAI_SYSTEM) throw Error("cannot look up the host '{}': {}", host, system_reason());
    throw UsageError("the host '{}' has no address: {}. Check MASTER_ADDR", host, gai_strerror(code));
  }
  return {found, freeaddrinfo};
}

std::string numeric_address(const std::string& host) {
  const Addresses addresses = resolve(host, 0);
  std::vector<std::tuple<bool, bool, size_t, std::string>> ranked;
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    const std::string text = numeric(address->ai_addr).first;
    ranked.emplace_back(address->ai_family != AF_INET, is_loopback(text), ranked.size(), text);
  }
  return std::get<std::string>(std::ranges::min(ranked));
}

bool is_loopback(const std::string& host) {
  in_addr address{};
  if (inet_pton(AF_INET, host.c_str(), &address) == 1) return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET;
  return host == "localhost" || host == "::1";
}

Descriptor connect_to(const addrinfo& addresses, std::chrono::seconds patience) {
  for (const addrinfo* address = &addresses; address != nullptr; address = address->ai_next) {
    Descriptor connection(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval limit{.tv_sec = patience.count(), .tv_usec = 0};
    setsockopt(connection.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    if (connect(connection.get(), address->ai_addr, address->ai_addrlen) == 0) return connection;
    // A call with a time limit is never restarted, not even after the process was suspended.
    if (errno == EINTR) return connect_to(*address, patience);
  }
  return Descriptor();
}

Descriptor listen_on(const addrinfo& address) {
  Descriptor listener(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int yes = 1;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  if (bind(listener.get(), address.ai_addr, address.ai_addrlen) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    return Descriptor();
  }
  return listener;
}

std::pair<std::string, int> bound_to(const Descriptor& socket) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &length);
  return numeric(reinterpret_cast<sockaddr*>(&address));
}

std::string connected_to(const Descriptor& socket) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  if (getpeername(socket.get(), reinterpret_cast<sockaddr*>(&address), &length) != 0) {
    throw Error("lost a connection that had just been made: {}", system_reason());
  }
  return numeric(reinterpret_cast<sockaddr*>(&address)).first;
}

// Connecting a datagram socket only chooses a route. Version 4 goes first, since all ranks must use the same.
std::string address_towards(const std::string& host) {
  constexpr int kAnyPort = 9;
  const Addresses addresses = resolve(host, kAnyPort);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
      if (address->ai_family != family) continue;
      const Descriptor probe(socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
      if (connect(probe.get(), address->ai_addr, address->ai_addrlen) == 0) return bound_to(probe).first;
    }
  }
  throw UsageError("this host has no route to '{}'. Check MASTER_ADDR", host);
}

std::vector<std::pair<std::string, std::string>> interface_addresses() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw Error("cannot list the network interfaces: {}", system_reason());
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  std::vector<std::pair<std::string, std::string>> all;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == family)
        all.emplace_back(entry->ifa_name, numeric(entry->ifa_addr).first);
    }
  }
  return all;
}

std::vector<std::string> addresses_of_interfaces(const std::string& names) {
  std::vector<std::string> addresses;
  std::istringstream list(names);
  for (std::string name; std::getline(list >> std::ws, name, ',');) {
    name.erase(name.find_last_not_of(' ') + 1);
    if (!name.empty()) addresses.push_back(address_of_interface(name));
  }
  return addresses;
}

std::string interface_of_address(const std::string& address) {
  for (const auto& [interface, own] : interface_addresses()) {
    if (own == address) return interface;
  }
  throw Error("host '{}' has no network interface with the address {}", host_name(), address);
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

}  // namespace braid::detail
