#include "comm/connection.h"

#include <braid/error.h>

#include "comm/gloo/address_book.h"
#include "comm/gloo/backend.h"
#include "comm/gloo/transport.h"
#include "comm/nccl/backend.h"
#include "comm/nccl/transport.h"
#include "comm/rendezvous.h"
#include "comm/shm/segment.h"
#include "comm/shm/transport.h"
#include "support/place.h"
#include "support/random_name.h"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace braid::detail {
namespace {

/// A group's members on each host, in the order of their first.
std::vector<std::vector<int>> members_by_host(const Roster& roster) {
  std::vector<std::vector<int>> hosts;
  std::map<int, size_t> places;
  for (int member = 0; member < roster.size(); ++member) {
    const auto [place, is_new] = places.emplace(roster.session->hosts[roster.world_ranks[member]], hosts.size());
    (is_new ? hosts.emplace_back() : hosts[place->second]).push_back(member);
  }
  return hosts;
}

Roster part_of(const Roster& roster, const std::vector<int>& members) {
  Roster part{roster.session, roster.name, static_cast<int>(std::ranges::find(members, roster.rank) - members.begin())};
  for (const int member : members) part.world_ranks.push_back(roster.world_ranks[member]);
  return part;
}

/// Has the members on each host map one segment. Returns false unless all could. `local` joins this rank's
/// `neighbours`, if it has any.
bool share_memory(const Roster& roster, const std::vector<int>& neighbours, const Exchange& exchange,
                  std::shared_ptr<Transport>& local) {
  const Backend wanted = roster.session->options.backend;
  const Roster here = part_of(roster, neighbours);
  const bool trying = wanted != Backend::Gloo && here.size() > 1;
  std::unique_ptr<shm::Segment> segment;
  std::string obstacle = wanted == Backend::Gloo ? "it was given another backend" : "";
  if (wanted == Backend::Shm && neighbours.front() != 0) obstacle = "it is on another host, or in another container";
  const auto open = [&](const std::string& address) {
    try {
      segment = std::make_unique<shm::Segment>(address, here.rank, here.size());
    } catch (const Error& error) {
      obstacle = error.what();
    }
  };
  if (trying && here.rank == 0) open("");
  const std::string address = exchange(segment ? segment->address() : "")[neighbours.front()];
  if (trying && here.rank != 0 && !address.empty()) open(address);

  const auto obstacles = exchange(obstacle);
  const auto first = std::ranges::find_if(obstacles, [](const auto& text) { return !text.empty(); });
  if (first != obstacles.end() && wanted == Backend::Shm) {
    throw UsageError("group '{}' cannot use the shm backend, because rank {} cannot share memory: {}. Use auto or gloo",
                     roster.name, roster.world_ranks[first - obstacles.begin()], *first);
  }
  if (first == obstacles.end() && segment) local = shm::make_transport(here, std::move(segment));
  return first == obstacles.end();
}

void connect_hosts(Connection& connection, const Exchange& exchange) {
  const Roster& roster = connection.roster;
  const auto hosts = members_by_host(roster);
  const auto is_here = [&](const std::vector<int>& members) { return std::ranges::count(members, roster.rank) > 0; };
  const std::vector<int>& neighbours = *std::ranges::find_if(hosts, is_here);
  std::shared_ptr<Transport> local;
  const bool shared = share_memory(roster, neighbours, exchange, local);
  const auto book = c10::make_intrusive<AddressBook>();
  if (shared && hosts.size() == 1) {
    connection.backend = Backend::Shm;
    connection.transport = local;
  } else if (roster.size() > 1) {
    std::optional<TwoLevels> two_levels;
    if (shared && std::ssize(hosts) < roster.size()) {
      std::vector<int> leaders;
      for (const auto& members : hosts) leaders.push_back(members.front());
      const bool leads = neighbours.front() == roster.rank;
      two_levels.emplace(
          hosts, roster.rank, local,
          leads ? make_gloo_backend(part_of(roster, leaders), connection.key + "/leaders", book) : nullptr);
    }
    connection.backend = Backend::Gloo;
    connection.transport =
        make_gloo_transport(roster, make_gloo_backend(roster, connection.key, book), std::move(two_levels));
  }
  if (roster.session->size > roster.session->most_eager_ranks) book->add_members(exchange(book->own_entries()));
}

/// NCCL takes one rank for each GPU. Ranks that share one copy their tensors through the host.
void connect_gpus(Connection& connection) {
  const Roster& roster = connection.roster;
  const Session& session = *roster.session;
  if (session.gpus.empty() || session.options.backend == Backend::Shm || session.options.backend == Backend::Gloo)
    return;
  std::set<std::string> taken;
  for (const int rank : roster.world_ranks) {
    if (taken.insert(session.gpus[rank]).second) continue;
    if (session.options.backend != Backend::Nccl) return;
    throw UsageError("the nccl backend needs a GPU for each rank, but rank {} has none of its own; use auto", rank);
  }
  connection.backend = Backend::Nccl;
  connection.device_transport = make_nccl_transport(roster, connection.key, connection.transport);
}

/// For each rank, the first with which it can really share memory.
std::vector<int> find_hosts(int rank, const Exchange& exchange) {
  std::optional<shm::Segment> probe;
  try {
    probe.emplace("", 0, 2);
  } catch (const Error&) {
    probe.reset();
  }
  const std::vector<std::string> addresses = exchange(probe ? probe->address() : "");
  const auto first = std::find_if(addresses.begin(), addresses.begin() + rank, shm::Segment::can_open);
  std::vector<int> hosts;
  for (const std::string& text : exchange(std::to_string(first - addresses.begin()))) {
    const int seen = std::stoi(text);
    hosts.push_back(seen < std::ssize(hosts) ? hosts[seen] : seen);
  }
  return hosts;
}

/// How the ranks of a job trade texts before they have their group. Through the store, every rank would read every
/// other's text from rank 0's host. A large job therefore uses a ring of Gloo connections.
Exchange first_exchange(const Roster& job) {
  Session& session = *job.session;
  if (!job.is_large()) {
    return [job, round = 0](const std::string& text) mutable {
      return exchange_in_store(job, fmt::format("join/{}", round++), text);
    };
  }
  const auto ring =
      std::make_shared<Connection>(Connection{.roster = job, .backend = Backend::Gloo, .key = session.key + "/ring"});
  ring->transport = make_gloo_transport(job, make_gloo_backend(job, ring->key, session.store), std::nullopt);
  ring->group_log = session.record->add_group(ring->key, job.name);
  meet_in_store(job, "ring");
  return std::bind_front(&Group::all_gather_text, Group(ring, job.name));
}

std::string process_name() {
  static const std::string drawn = random_name();
  return fmt::format("{}-{}", drawn, getpid());  // A forked process inherits `drawn`.
}

}  // namespace

Group connect(const Roster& roster, const std::string& key, const Exchange& exchange) {
  auto connection = std::make_shared<Connection>();
  connection->roster = roster;
  connection->key = key;
  connect_hosts(*connection, exchange);
  if (roster.size() == 1) return {nullptr, roster.name, roster.session->device};
  connect_gpus(*connection);
  connection->group_log = roster.session->record->add_group(key, roster.name);
  return {std::move(connection), roster.name, roster.session->device};
}

Group join(const std::shared_ptr<Session>& session) {
  const Roster roster = whole_job(session);
  session->record = Record::of_this_thread();
  const Exchange exchange = first_exchange(roster);
  if (session->hosts.empty()) session->hosts = find_hosts(session->rank, exchange);
  // Ranks in containers of their own may see the same GPUs, and ranks of one host may each be shown others.
  const bool on_gpus = session->options.device != at::kCPU;
  const auto firsts = exchange(on_gpus ? gpu_uuid({session->options.device, 0}) : "");
  session->take_device(std::count(firsts.begin(), firsts.begin() + session->rank, firsts[session->rank]));
  // NCCL accepts ranks on one GPU if it takes them to be on different hosts.
  if (on_gpus) session->gpus = exchange(gpu_uuid(session->device) + variable("NCCL_HOSTID"));
  session->processes = exchange(process_name());
  return connect(roster, session->key, exchange);
}

}  // namespace braid::detail
