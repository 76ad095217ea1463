#pragma once

// The time of a collective, by the links that its group crosses. Consecutive ranks share a host.

#include "config/degrees.h"
#include "plan/machine.h"

namespace braid::train {

/// Some of a job's ranks, at equal distances.
struct Peers {
  int64_t ranks = 1;
  int64_t stride = 1;
};

/// The groups of a rank, in a mesh along `kAxes`.
struct Groups {
  explicit Groups(const Degrees& degrees);

  Peers tensor;
  Peers context;
  Peers expert;         ///< The innermost ranks of `shards`.
  Peers shards;         ///< FSDP's, for all parameters but the routed experts'.
  Peers expert_shards;  ///< Those of `shards` that hold the same experts.
  Peers replicas;
};

/// Gathering or reduce-scattering a whole of `bytes`. An all-reduce is both.
double ring_seconds(const Machine& machine, const Peers& peers, double bytes);

/// An all-to-all in which each rank has `bytes`, in equal parts for itself and for each of its peers.
double all_to_all_seconds(const Machine& machine, const Peers& peers, double bytes);

}  // namespace braid::train
