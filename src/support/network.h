#pragma once

#include "support/descriptor.h"

#include <netdb.h>

#include <chrono>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace braid::detail {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

/// Throws a UsageError if `host` has no address.
Addresses resolve(const std::string& host, int port);

/// The address of `host` by which other hosts most likely know it: version 4 goes first, and loopback last.
std::string numeric_address(const std::string& host);

/// Whether `host` is "localhost" or a loopback address.
bool is_loopback(const std::string& host);

/// Each returns a TCP socket, or none and leaves the reason in `errno`. `connect_to` tries all of the addresses.
Descriptor connect_to(const addrinfo& addresses, std::chrono::seconds patience);
Descriptor listen_on(const addrinfo& address);

/// The numeric address and the port at this end of a socket.
std::pair<std::string, int> bound_to(const Descriptor& socket);

/// The numeric address at the other end of a socket.
std::string connected_to(const Descriptor& socket);

/// The numeric address from which this host would reach `host`. It sends nothing.
std::string address_towards(const std::string& host);

/// Each interface with each of its numeric addresses. Those of version 4 come first.
std::vector<std::pair<std::string, std::string>> interface_addresses();

/// The numeric address of each network interface in a list such as "eth0,eth1". For an interface without an address,
/// the call throws a UsageError that lists those that have one.
std::vector<std::string> addresses_of_interfaces(const std::string& names);

/// The network interface that has a numeric address of this host.
std::string interface_of_address(const std::string& address);

std::string host_name();

}  // namespace braid::detail
