#pragma once

#include <braid/comm/init.h>

#include "comm/nccl/communicators.h"
#include "monitor/diagnosis.h"
#include "support/running_clock.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace braid::detail {

class Monitor;

/// How often a sleeping rank looks for a dead peer, an abort or the end of its timeout.
constexpr std::chrono::milliseconds kWatchInterval{50};
static_assert(kWatchInterval <= RunningClock::kReadEvery);

/// The timeout for c10d, which would count time spent suspended, and name neither the group nor the operation. braid
/// keeps the session's timeout itself.
constexpr std::chrono::hours kNeverTimeOut{24 * 365};

/// One rank's part in a job: what all of its groups share.
struct Session {
  Session() = default;
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  int rank = 0;
  int size = 1;
  InitOptions options;
  /// The key of the group of all ranks, with which the keys of the other groups begin. It tells a process's jobs apart.
  std::string key = "world";
  c10::intrusive_ptr<c10d::Store> store;
  /// Whether the store is in this process's memory, so that a request cannot stall and needs no thread of its own.
  bool store_is_in_memory = false;
  /// Where this rank listens for the others.
  std::string address = "127.0.0.1";
  /// The addresses of any further interfaces that the user has named, over which Gloo spreads its collectives.
  std::vector<std::string> further_addresses;
  /// For each rank, the first rank of its host and, on GPUs, what NCCL knows its GPU by.
  std::vector<int> hosts;
  std::vector<std::string> gpus;
  /// For each rank, a name of its process, which is the same in all jobs that the process has joined.
  std::vector<std::string> processes;
  at::Device device = at::kCPU;
  /// The GPU that the program had chosen for this rank before it joined, if any.
  std::optional<at::DeviceIndex> chosen_gpu;
  const std::shared_ptr<Communicators> communicators = std::make_shared<Communicators>();

  std::shared_ptr<Record> record = Record::of_this_thread();
  /// The monitor is null during the rendezvous, and when the ranks are threads.
  std::shared_ptr<Monitor> monitor;

  /// A larger group connects lazily, as address_book.h describes, and a larger job does not start up through the store.
  int most_eager_ranks = 64;

  /// Whether a waiting rank has a core to itself, and so may spin.
  std::atomic<bool> may_spin = false;
  /// Set from any thread, it makes every wait of this rank throw.
  std::atomic<bool> aborted = false;
  /// Without a monitor, how long a rank that has lost another holds back, so that a supervisor hears of the cause
  /// first.
  std::chrono::milliseconds grace{0};

  /// Makes a device of the options' type the thread's: `chosen_gpu`, or else the one for this rank's `place` among the
  /// ranks that see the same devices.
  void take_device(int64_t place);

  /// Connects the ranks' monitors through `exchange`, which trades one text among all of them. Collective.
  void start_monitor(bool one_terminal, const std::function<std::vector<std::string>(const std::string&)>& exchange);

  /// When a wait that starts now times out.
  RunningClock::time_point deadline() const;

  void throw_if_aborted() const;
  /// Whether pending operations are to be left unfinished, because this rank is failing.
  bool abandoning() const;

  /// Tells the job that this rank cannot continue, aborts its communicators, and throws an Error with the first cause.
  [[noreturn]] void fail(Alarm::Kind kind, const std::string& message);
  [[noreturn]] void time_out(const std::string& awaited);

 private:
  std::atomic<bool> held_back_ = false;
};

/// Who is in a group.
struct Roster {
  std::shared_ptr<Session> session;
  std::string name;
  int rank = 0;
  std::vector<int> world_ranks;

  int size() const { return static_cast<int>(world_ranks.size()); }
  /// Whether the group has more than `Session::most_eager_ranks`.
  bool is_large() const { return size() > session->most_eager_ranks; }

  /// An operation, and members by their ranks in the job, for messages.
  std::string describe(Operation operation, uint64_t number) const;
  std::string describe(const std::vector<int>& members) const;
};

Roster whole_job(const std::shared_ptr<Session>& session);

}  // namespace braid::detail
