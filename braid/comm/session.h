#pragma once

#include <braid/comm/init.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <vector>

namespace braid::detail {

using Clock = std::chrono::steady_clock;

/// How often a sleeping rank looks for a dead peer, an abort or the end of its timeout.
constexpr std::chrono::milliseconds kWatchInterval{50};

/// One rank's part in a job: what all of its groups share.
struct Session {
  int rank = 0;
  int size = 1;
  InitOptions options;
  c10::intrusive_ptr<c10d::Store> store;

  /// Whether the job is confined to this host's loopback interface.
  bool loopback = true;

  /// Whether a waiting rank has a core to itself, and so may spin.
  std::atomic<bool> may_spin = false;

  /// Set from any thread, it makes every wait of this rank throw.
  std::atomic<bool> aborted = false;

  /// How long `yield_to_cause` waits. Zero when nobody supervises the ranks.
  std::chrono::milliseconds grace{0};

  /// When a wait that starts now times out.
  Clock::time_point deadline() const;

  void throw_if_aborted() const;

  /// Whether pending operations are to be left unfinished, because this rank is failing.
  bool abandoning() const;

  /// To be called before throwing an error that only follows from another rank's end. It holds this rank back, so that
  /// a supervisor hears of the cause first.
  void yield_to_cause();

 private:
  std::atomic<bool> yielded_ = false;
};

/// Who is in a group.
struct Roster {
  std::shared_ptr<Session> session;
  std::string name;
  int rank = 0;
  std::vector<int> world_ranks;

  int size() const { return static_cast<int>(world_ranks.size()); }

  /// An operation, for messages: "all_reduce #3 of group 'dp'". Each kind of traffic is numbered from 1.
  std::string describe(Operation operation, uint64_t number) const;

  /// Members, for messages, by their ranks in the job: "rank 4" or "ranks 4, 6".
  std::string describe(const std::vector<int>& members) const;
};

}  // namespace braid::detail
