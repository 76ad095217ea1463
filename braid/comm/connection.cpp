#include <braid/base/error.h>
#include <braid/comm/c10d_transport.h>
#include <braid/comm/connection.h>
#include <braid/comm/gloo/backend.h>
#include <braid/comm/rendezvous.h>
#include <braid/comm/shm/segment.h>
#include <braid/comm/shm/transport.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace braid::detail {
namespace {

/// A segment that every member has mapped, or null if the group is not to use one. Memory counts as shared when each
/// rank has really opened the first rank's segment.
std::unique_ptr<shm::Segment> share_memory(const Roster& roster, const Exchange& exchange) {
  const Backend wanted = roster.session->options.backend;
  const bool trying = wanted != Backend::Gloo && roster.size() > 1;
  std::unique_ptr<shm::Segment> segment;
  std::string obstacle;
  const auto open = [&](const std::string& address) {
    try {
      segment = std::make_unique<shm::Segment>(address, roster.rank, roster.size());
    } catch (const Error& error) {
      obstacle = error.what();
    }
  };

  if (trying && roster.rank == 0) open("");
  const std::string address = exchange(segment ? segment->address() : "").front();
  if (trying && roster.rank != 0 && !address.empty()) open(address);
  if (!segment && obstacle.empty()) obstacle = "it was given another backend";

  const auto obstacles = exchange(obstacle);
  const auto first = std::ranges::find_if(obstacles, [](const auto& text) { return !text.empty(); });
  if (first == obstacles.end()) return segment;
  if (trying && wanted == Backend::Shm) {
    throw UsageError("group '{}' cannot use the shm backend, because rank {} cannot share memory: {}. Use auto or gloo",
                     roster.name, roster.world_ranks[first - obstacles.begin()], *first);
  }
  return nullptr;
}

}  // namespace

Group connect(const Roster& roster, const std::string& key, const Exchange& exchange) {
  auto segment = share_memory(roster, exchange);
  if (roster.size() == 1) return {nullptr, roster.name};

  auto connection = std::make_shared<Connection>();
  connection->roster = roster;
  connection->key = key;
  connection->backend = segment ? Backend::Shm : Backend::Gloo;
  connection->transport = segment ? shm::make_transport(roster, std::move(segment))
                                  : make_c10d_transport(roster, make_gloo_backend(roster, key));
  return {std::move(connection), roster.name};
}

Group join(const std::shared_ptr<Session>& session) {
  Roster roster{session, "world", session->rank, std::vector<int>(session->size)};
  std::iota(roster.world_ranks.begin(), roster.world_ranks.end(), 0);
  int round = 0;
  return connect(roster, "world", [&](const std::string& text) {
    return exchange_in_store(roster, fmt::format("join/{}", round++), text);
  });
}

}  // namespace braid::detail
