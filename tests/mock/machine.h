#pragma once

// The state of the pretend GPUs, without LibTorch's tensors. One lock guards all of it. Whichever thread makes a kernel
// able to run also runs it, so the GPUs need no threads.

#include "tests/mock/memory.h"

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace braid::mock {

struct StreamId {
  int gpu = 0;
  int stream = 0;

  auto operator<=>(const StreamId&) const = default;
};

/// One operation of NCCL's, in which a kernel of each member's GPU takes part.
struct Meeting {
  struct Member {
    std::optional<int> stream;  ///< Set once the member has launched its kernel.
    bool running = false;
    std::string call;  ///< The meeting never ends unless this is the same for all members.
  };

  std::map<int, Member> members;  ///< By GPU.
  std::function<void()> carry_out;
  bool done = false;
};

struct Kernel {
  struct Access {
    std::shared_ptr<Block> block;
    size_t begin = 0;
    size_t end = 0;
    bool writes = false;
    size_t moved = 0;  ///< The bytes that pass between the kernel and the memory.
  };

  std::string name;
  std::string variant = {};  ///< What else makes it another kernel to load, such as a dtype.
  std::vector<Access> accesses = {};
  /// What the kernel computes. For one of NCCL's, what it leaves behind if it is aborted.
  std::function<void()> run = {};
  std::shared_ptr<Meeting> meeting = {};
  std::shared_ptr<const bool> aborted = {};  ///< Of its communicator.
  Clock clock{};
};

class Machine {
 public:
  static Machine& get();

  void reset(const Options& options);
  Options options();
  Report report();
  Timeline take_timeline(int gpu);
  size_t take_peak_bytes(int gpu);
  bool host_comes_to_a_wait(int gpu, std::chrono::seconds patience);
  size_t unfinished_kernels(int gpu);

  int next_pool_stream(int gpu, bool high_priority);
  /// Whether a kernel that was launched now would run at once.
  bool is_idle(StreamId stream);
  void launch(StreamId stream, Kernel kernel);

  /// An event is the clock of its stream.
  Clock record(StreamId stream);
  bool is_done(int gpu, const Clock& event);
  void make_wait(StreamId stream, const Clock& event);
  /// Blocks the host, whose later launches then come after `event`.
  void synchronize(int gpu, const Clock& event);
  /// Calls `land` once the host has waited for what `stream` now holds. Until then, the host has no right to see it.
  void after_host_waits(StreamId stream, std::function<void()> land);

  std::shared_ptr<Block> allocate(StreamId stream, size_t bytes);
  void record_stream(Block& block, int stream);
  void free(std::shared_ptr<Block> block);

  /// The meeting of that name, for which each of `gpus` asks once.
  std::shared_ptr<Meeting> find_meeting(const std::string& name, const std::vector<int>& gpus);
  /// Blocks the host of `gpu` until those of all members have come, or `aborted` is set.
  void meet_hosts(int gpu, const std::shared_ptr<Meeting>& meeting, const std::string& purpose, const bool& aborted);
  /// Sets a communicator's flag, which ends its kernels.
  void abort(bool& aborted);
  /// Runs `change` under the lock, and then whatever kernels can run.
  void update(const std::function<void()>& change);

  void add_fault(const std::string& fault);

  void note_waits(const std::vector<std::string>& waits);
  bool is_removed(const std::string& wait);

 private:
  friend class CycleSearch;

  struct Stream {
    Clock clock{};
    std::deque<Kernel> queue;
  };
  struct HostWait {
    std::string purpose;
    Clock event{};
    std::shared_ptr<Meeting> meeting = {};
  };
  struct Gpu {
    std::array<Stream, kStreams> streams;
    Clock finished{};
    Clock host{};  ///< What the host has waited for.
    std::optional<HostWait> host_wait;
    std::vector<std::pair<Clock, std::function<void()>>> downloads;
    std::set<std::string> loaded;
    std::array<int, 2> taken_from_pool{};
    Pools pools;
    size_t allocated = 0;
    size_t peak = 0;
    Timeline timeline;
    std::string error;  ///< Of a kernel, which has printed its cause. As in CUDA, every later call fails with it.
  };
  using Lock = std::unique_lock<std::mutex>;

  Clock clock_of(StreamId stream) const;
  void block_host(Lock& lock, int gpu, HostWait wait, const std::function<bool()>& is_over);
  void throw_if_failed(int gpu) const;
  void fail(const std::string& fault);
  void advance();
  bool try_run(int gpu, int stream);

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t resets_ = 0;
  Options options_;
  Report report_;
  std::vector<Gpu> gpus_{kGpus};
  std::set<StreamId> busy_;
  std::map<std::string, std::pair<std::shared_ptr<Meeting>, size_t>> meetings_;  // With how many have yet to ask.
};

/// Finds hosts and streams that wait for each other. Each waits for all of those that it names, so a cycle is a
/// deadlock.
class CycleSearch {
 public:
  explicit CycleSearch(const Machine& machine) : machine_(machine) {}

  /// Describes a cycle that holds up the host of `gpu`. Empty if there is none.
  std::string from_host(int gpu) { return visit({gpu, kHost}); }
  /// Describes a chain of waits from the host of `gpu`, which is in no cycle, up to a host that waits for no GPU.
  std::string chain_from_host(int gpu) const;

 private:
  static constexpr int kHost = -1;

  std::string visit(StreamId waiter);
  std::vector<StreamId> awaited_by(StreamId waiter) const;
  std::string describe(StreamId waiter) const;

  const Machine& machine_;
  std::vector<StreamId> path_;
  std::set<StreamId> cleared_;
};

}  // namespace braid::mock
