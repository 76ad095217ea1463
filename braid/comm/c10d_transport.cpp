#include <braid/base/error.h>
#include <braid/comm/c10d_calls.h>
#include <braid/comm/c10d_transport.h>
#include <braid/comm/rendezvous.h>

#include <ATen/core/LegacyTypeDispatch.h>

#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

namespace braid::detail {
namespace {

bool is_transfer(Operation operation) { return operation == Operation::Send || operation == Operation::Recv; }

/// A thread that sees operations to their end, in order. c10d finishes some work only when it is waited for, and drops
/// a transfer whose handle is dropped, so somebody must wait even when the user does not.
class Lane {
 public:
  Lane() = default;
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;

  /// Gives up the pending transfers. A collective cannot be given up, so this waits for it.
  ~Lane() {
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
      for (const Task& task : tasks_) {
        if (!is_transfer(task.request.operation)) continue;
        for (const Call& call : task.calls) call.work->abort();
      }
    }
    changed_.notify_all();
    thread_.join();
  }

  /// Returns the operation's number in this lane, and its end.
  std::pair<uint64_t, std::shared_future<void>> add(Request request, std::vector<Call> calls) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back({std::move(request), std::move(calls)});
    changed_.notify_all();
    return {++added_, tasks_.back().done.get_future().share()};
  }

  /// Waits until nothing is pending, and says whether that happened in time.
  bool drain(Clock::duration patience) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, patience, [&] { return tasks_.empty(); });
  }

 private:
  struct Task {
    Request request;
    std::vector<Call> calls;
    std::promise<void> done;
  };

  static void complete(const Task& task) {
    // A receive may be posted long before its send. Its timeout starts when the user waits, and is kept by the future.
    const auto timeout = is_transfer(task.request.operation) ? std::chrono::hours(24 * 365) : kNoTimeout;
    for (const Call& call : task.calls) {
      if (!call.work->wait(timeout)) throw Error("it was given up");
      call.unpack();
    }
    if (task.request.finish) task.request.finish();
  }

  void run() {
    const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return closing_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      Task& task = tasks_.front();
      lock.unlock();
      std::exception_ptr failure;
      try {
        complete(task);
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      auto done = std::move(task.done);
      tasks_.pop_front();
      failure ? done.set_exception(failure) : done.set_value();
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  uint64_t added_ = 0;
  bool closing_ = false;
  std::thread thread_{[this] { run(); }};
};

class C10dTransport final : public Transport, public std::enable_shared_from_this<C10dTransport> {
 public:
  C10dTransport(Roster roster, c10::intrusive_ptr<c10d::Backend> backend)
      : roster_(std::move(roster)), backend_(std::move(backend)) {}

  ~C10dTransport() override {
    const auto deadline = roster_.session->deadline();
    const auto patient = [&] { return !timed_out_ && !roster_.session->abandoning() && Clock::now() < deadline; };
    for (auto& [key, lane] : lanes_) {
      while (key.first != Operation::Recv && patient() && !lane.drain(kWatchInterval)) continue;
    }
    // A failing rank must not wait for a collective that its peers may never join.
    if (const auto found = lanes_.find(kCollectives); found != lanes_.end() && !found->second.drain({})) {
      std::thread([lane = lanes_.extract(found), backend = backend_]() mutable { lane = {}; }).detach();
    }
  }

  Future start(Request request) override {
    const Operation operation = request.operation;
    const LaneKey key = is_transfer(operation) ? LaneKey(operation, request.peer) : kCollectives;
    const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
    const std::scoped_lock lock(mutex_);
    std::vector<Call> calls;
    try {
      calls = start_calls(*backend_, request);
    } catch (...) {
      request.finish = [failure = std::current_exception()] { std::rethrow_exception(failure); };
    }
    const auto ticket = lanes_[key].add(std::move(request), std::move(calls));
    return Future([self = shared_from_this(), ticket, operation, key] {
      self->wait(ticket.second, operation, ticket.first, key.second);
    });
  }

 private:
  /// Transfers have a lane for each direction and peer. Collectives share one.
  using LaneKey = std::pair<Operation, int>;
  static constexpr LaneKey kCollectives{Operation::Barrier, -1};

  void wait(const std::shared_future<void>& done, Operation operation, uint64_t number, int peer) {
    Session& session = *roster_.session;
    const auto peers = [&] {
      std::vector<int> others;
      for (int rank = 0; rank < roster_.size(); ++rank) {
        if (rank == peer || (peer < 0 && rank != roster_.rank)) others.push_back(rank);
      }
      return (others.size() > 1 ? "one of " : "") + roster_.describe(others);
    };

    const auto deadline = session.deadline();
    while (done.wait_for(kWatchInterval) != std::future_status::ready) {
      session.throw_if_aborted();
      if (!timed_out_ && Clock::now() < deadline) continue;
      timed_out_ = true;
      throw Error("rank {} timed out after {:g} s waiting for {} in {}", session.rank, session.options.timeout.count(),
                  peers(), roster_.describe(operation, number));
    }
    try {
      done.get();
    } catch (const std::exception& error) {
      session.yield_to_cause();
      throw Error("rank {} lost {} in {}: {}", session.rank, peers(), roster_.describe(operation, number),
                  plain_message(error));
    }
  }

  Roster roster_;
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::mutex mutex_;
  std::map<LaneKey, Lane> lanes_;
  std::atomic<bool> timed_out_ = false;
};

}  // namespace

std::shared_ptr<Transport> make_c10d_transport(Roster roster, c10::intrusive_ptr<c10d::Backend> backend) {
  return std::make_shared<C10dTransport>(std::move(roster), std::move(backend));
}

}  // namespace braid::detail
