#include "plan/links.h"

#include <algorithm>

namespace braid::train {
namespace {

/// How many of the peers share a host.
double neighbours_of(const Machine& machine, const Peers& peers) {
  const double on_a_host = static_cast<double>(machine.ranks_per_host) / static_cast<double>(peers.stride);
  return std::clamp(on_a_host, 1.0, static_cast<double>(peers.ranks));
}

}  // namespace

Groups::Groups(const Degrees& degrees)
    : tensor{degrees.tp, 1},
      context{degrees.cp, degrees.tp},
      expert{degrees.ep, degrees.tp},
      shards{degrees.shard_ranks(), degrees.tp},
      expert_shards{degrees.shard_ranks() / degrees.ep, degrees.ep * degrees.tp},
      replicas{degrees.replicas(), degrees.shard_ranks() * degrees.tp} {}

double ring_seconds(const Machine& machine, const Peers& peers, double bytes) {
  if (peers.ranks == 1 || bytes == 0) return 0;
  const auto ranks = static_cast<double>(peers.ranks);
  const double sent = bytes * (ranks - 1) / ranks;
  const double neighbours = neighbours_of(machine, peers);
  if (neighbours == ranks) return machine.inside(sent);
  // Each member on a host brings a link of its own, and a ring meets the latency once for each host.
  const double latency = machine.between.fixed * ranks / neighbours;
  return std::max(machine.inside(sent), latency + (machine.between.per_unit * sent / neighbours));
}

double all_to_all_seconds(const Machine& machine, const Peers& peers, double bytes) {
  if (peers.ranks == 1) return 0;
  const auto ranks = static_cast<double>(peers.ranks);
  const double neighbours = neighbours_of(machine, peers);
  const double inside = machine.inside(bytes * (neighbours - 1) / ranks);
  // Unlike in a ring, every byte for another host leaves through the rank's own link.
  return neighbours == ranks ? inside : std::max(inside, machine.between(bytes * (ranks - neighbours) / ranks));
}

}  // namespace braid::train
