#include "comm/introduction.h"

#include <braid/error.h>

#include "comm/meeting.h"
#include "comm/rendezvous.h"
#include "comm/startup.h"
#include "support/checksum.h"
#include "support/network.h"
#include "support/random_name.h"
#include "torch_internals/device.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <deque>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace braid::detail {
namespace {

/// Returns what `work` returns on each rank, or throws the first rank's error on all.
std::vector<std::string> share_results(const Exchange& exchange, const std::function<std::string()>& work) {
  std::string own;
  try {
    own = "+" + work();
  } catch (const UsageError& error) {
    own = std::string("U") + error.what();
  } catch (const std::exception& error) {
    own = "E" + plain_message(error);
  }
  std::vector<std::string> all = exchange(own.substr(0, kLongestIntroduction));
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].starts_with('U')) throw UsageError("rank {} cannot join: {}", rank, all[rank].substr(1));
    if (all[rank].starts_with('E')) throw Error("rank {} cannot join: {}", rank, all[rank].substr(1));
    all[rank].erase(0, 1);
  }
  return all;
}

/// Equal for processes that reach each other through loopback. Copies of one virtual machine differ in their addresses.
std::string network_identity() {
  std::string boot;
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot)) boot = host_name();
  std::error_code unknown;
  const std::string space = std::filesystem::read_symlink("/proc/self/ns/net", unknown).string();
  return std::to_string(hash_of(fmt::format("{} {} {}", boot, space, interface_addresses())));
}

/// A process starts on GPU 0, so the program has chosen the GPUs if any rank is on another.
void keep_chosen_gpus(const Exchange& exchange, Session& session) {
  const auto current = [&] { return current_stream(at::Device(session.options.device)).device_index(); };
  const auto gpus = share_results(exchange, [&] { return std::to_string(session.chosen_gpu.value_or(current())); });
  if (std::ranges::count(gpus, "0") < std::ssize(gpus)) session.chosen_gpu = std::stoi(gpus[session.rank]);
}

/// The addresses of this host at which others might reach it.
std::deque<std::string> outward_addresses(const InitOptions& options) {
  if (const auto named = named_addresses(options); !named.empty()) return {named.front()};
  std::deque<std::string> addresses;
  for (const auto& [interface, address] : interface_addresses()) {
    if (!is_loopback(address) && !address.starts_with("fe80:")) addresses.push_back(address);
  }
  return addresses;
}

/// Whether this host can connect to another host's listener.
bool reaches(const std::string& address, int port) {
  constexpr std::chrono::seconds kPatience{4};
  // Every host may have an address such as that of Docker's bridge, which leads to the host itself.
  const auto is_own = [&](const auto& entry) { return entry.second == address; };
  return std::ranges::none_of(interface_addresses(), is_own) && connect_to(*resolve(address, port), kPatience);
}

/// The first of rank 0's addresses to which all other hosts can connect. One rank `tries` for each of those hosts.
std::string find_reachable_address(const Exchange& exchange, const Session& session, bool tries) {
  std::deque<std::string> untried = session.rank == 0 ? outward_addresses(session.options) : std::deque<std::string>();
  Descriptor listener;
  const auto listen_on_next = [&] {
    for (listener = Descriptor(); !listener && !untried.empty(); untried.pop_front()) {
      listener = listen_on(*resolve(untried.front(), 0));
    }
    return listener ? fmt::format("{}", fmt::join(bound_to(listener), " ")) : "";
  };
  std::vector<std::string> failures;
  std::string address;
  for (int port = 0; std::istringstream(share_results(exchange, listen_on_next).front()) >> address >> port;) {
    const auto answers = share_results(exchange, [&] { return !tries || reaches(address, port) ? "yes" : "no"; });
    const auto cut_off = std::ranges::find(answers, "no");
    if (cut_off == answers.end()) return address;
    failures.push_back(fmt::format("rank {} cannot connect to {}", cut_off - answers.begin(), address));
  }
  if (failures.empty()) failures.emplace_back("its host has only loopback");
  throw UsageError(
      "rank 0 has no address that all ranks reach: {}. The hosts need a network that allows TCP on any port; name its "
      "interface in InitOptions::interface or GLOO_SOCKET_IFNAME",
      fmt::join(failures, "; "));
}

}  // namespace

void introduce(const Exchange& exchange, const std::shared_ptr<Session>& session) {
  const InitOptions& options = session->options;
  const auto devices = share_results(exchange, [&] {
    check_options(options);
    named_addresses(options);
    return c10::DeviceTypeName(options.device, /*lower_case=*/true);
  });
  if (const auto odd = std::ranges::adjacent_find(devices, std::not_equal_to()); odd != devices.end()) {
    throw UsageError("rank {} is given the device {}, but rank {} is given {}; give all ranks the same",
                     odd - devices.begin(), *odd, odd - devices.begin() + 1, *std::next(odd));
  }
  if (options.device != at::kCPU) keep_chosen_gpus(exchange, *session);
  if (session->size == 1) return;

  const auto networks = share_results(exchange, network_identity);
  const bool one_host = std::ranges::count(networks, networks.front()) == std::ssize(networks);
  const bool leads_host = std::ranges::find(networks, networks[session->rank]) == networks.begin() + session->rank;
  const std::string address =
      one_host ? "127.0.0.1" : find_reachable_address(exchange, *session, leads_host && session->rank != 0);

  const auto serve = [&] {
    return session->rank == 0 ? fmt::format("{} job-{}", serve_store_at(*session, address), random_name()) : "";
  };
  int port = 0;
  std::istringstream(share_results(exchange, serve).front()) >> port >> session->key;
  meet_at(address, port, session);
}

}  // namespace braid::detail
