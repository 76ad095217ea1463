#pragma once

#include "comm/gloo/lane.h"

#include <memory>
#include <optional>
#include <vector>

namespace braid::detail {

/// The collectives of a group that has several ranks on some of its hosts. They combine their data in shared memory,
/// and only each host's first rank, its leader, uses the network.
class TwoLevels {
 public:
  /// `hosts` lists the members on each host. `local` joins those on this one, unless it has only this `rank`.
  TwoLevels(std::vector<std::vector<int>> hosts, int rank, std::shared_ptr<Transport> local,
            c10::intrusive_ptr<c10d::Backend> leaders);

  /// Carries out a reduction or an all-gather. Returns false for anything else.
  bool carry_out(const Request& request, Lane& lane) const;

  /// Starts a transfer if its peer is on this host.
  std::optional<Future> start_locally(Request& transfer) const;

 private:
  void reduce(const Request& request, Lane& lane) const;
  void reduce_to_root(const Request& request, Lane& lane) const;
  void gather(const Request& request, Lane& lane) const;
  void gather_unevenly(const Request& request, Lane& lane) const;
  void within_host(Request request) const;
  /// Among the leaders, who then give their host the output.
  void across_hosts(const Request& request, Lane& lane) const;

  std::vector<std::vector<int>> members_;  // Those of each host.
  std::vector<int> neighbours_;
  int64_t host_ = 0;
  int64_t local_rank_ = 0;
  int64_t hosts_;
  int64_t widest_ = 0;
  at::Tensor slots_;  // The row of each member in a matrix with `widest_` rows for each host.
  std::shared_ptr<Transport> local_;
  c10::intrusive_ptr<c10d::Backend> leaders_;
};

}  // namespace braid::detail
