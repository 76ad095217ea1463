#include "comm/shm/transport.h"

#include <braid/monitor/timeline.h>

#include "comm/shm/queue.h"

#include <fmt/format.h>

#include <pthread.h>
#include <sched.h>

#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

// Who moves the data: the thread that starts an operation writes what fits into the rings, and a thread that waits does
// the rest, for all of the group's operations. A helper thread covers the time in between, so that a rank that is
// computing, or waiting on another group, never holds up its peers. It steps in only after a delay, by which time most
// operations have found their waiter, and it never spins.

namespace braid::detail::shm {
namespace {

constexpr std::chrono::milliseconds kHelperDelay{1};

class ShmTransport final : public Transport, public std::enable_shared_from_this<ShmTransport> {
 public:
  ShmTransport(Roster roster, std::unique_ptr<Segment> segment)
      : roster_(std::move(roster)), segment_(std::move(segment)), doorbell_(segment_->doorbell(roster_.rank)) {}

  ~ShmTransport() override {
    std::unique_lock lock(mutex_);
    for (auto& [key, queue] : queues_) {
      if (key.first != Operation::Recv && !roster_.session->abandoning()) drive(lock, queue, queue.added());
    }
    closing_ = true;
    lock.unlock();
    helper_wake_.notify_one();
    doorbell_.ring();
    if (helper_.joinable()) helper_.join();
  }

  Future start(Request request) override {
    const LaneKey key = lane_of(request);
    const Traffic traffic = key == kCollectives ? Traffic::Collective : Traffic::Transfer;
    const std::scoped_lock lock(mutex_);
    if (failure_) return Future([failure = failure_] { std::rethrow_exception(failure); });

    Queue& queue = queues_.try_emplace(key, roster_, *segment_, traffic).first->second;
    const uint64_t number = queue.add(std::move(request));
    while (queue.send()) continue;
    if (key.first == Operation::Send) {
      while (queue.receive()) continue;
    }
    if (queue.ended() >= number) return {};
    call_helper();
    return Future([self = shared_from_this(), &queue, number] { self->wait(queue, number); });
  }

 private:
  void wait(Queue& queue, uint64_t number) {
    std::unique_lock lock(mutex_);
    drive(lock, queue, number);
    if (queue.ended() < number) std::rethrow_exception(failure_);
    call_helper();
  }

  /// Works until operation `number` of `queue` has ended, or the transport has failed.
  void drive(std::unique_lock<std::mutex>& lock, Queue& queue, uint64_t number) {
    const Session& session = *roster_.session;
    const auto deadline = session.deadline();
    auto next_check = Clock::now() + kWatchInterval;
    ++waiters_;
    while (!failure_ && queue.ended() < number) {
      const uint32_t seen = doorbell_.count();
      if (advance()) continue;
      if (Clock::now() >= next_check) {
        guarded([&] { check_peers(queue, deadline); });
        next_check = Clock::now() + kWatchInterval;
        continue;
      }
      lock.unlock();
      const Timeline::Scope idle(Timeline::Kind::Waiting, "waiting");
      if (!session.may_spin || !doorbell_.spin(seen)) doorbell_.sleep(seen, kWatchInterval);
      lock.lock();
    }
    --waiters_;
  }

  /// Throws if the oldest operation of `queue` will never end.
  void check_peers(const Queue& queue, RunningClock::time_point deadline) const {
    Session& session = *roster_.session;
    session.throw_if_aborted();
    std::vector<int> gone = queue.awaited();
    std::erase_if(gone, [&](int peer) { return segment_->present(peer); });
    // A peer may have written its last data just before it left, so only a second look is proof.
    const std::vector<int> awaited = queue.awaited();
    std::erase_if(gone, [&](int peer) { return std::ranges::find(awaited, peer) == awaited.end(); });
    if (!gone.empty()) {
      session.fail(Alarm::Kind::Loss, fmt::format("rank {} lost {} in {}: it has ended or failed", session.rank,
                                                  roster_.describe({gone.front()}), queue.describe()));
    }
    if (RunningClock::now() > deadline && !awaited.empty()) {
      session.time_out(fmt::format("{} in {}", roster_.describe(awaited), queue.describe()));
    }
  }

  /// Moves each queue a little, and says whether anything happened.
  bool advance() {
    bool moved = false;
    guarded([&] {
      for (auto& [key, queue] : queues_) {
        moved |= queue.send();
        moved |= queue.receive();
      }
    });
    return moved || failure_;
  }

  /// After a failure the rings are out of step, so it ends every pending and later operation, and the peers see this
  /// rank leave.
  template <typename Work>
  void guarded(const Work& work) {
    try {
      work();
    } catch (...) {
      failure_ = std::current_exception();
      for (auto& [key, queue] : queues_) queue.clear();
      segment_->leave();
    }
  }

  bool needs_help() const {
    const auto pending = [](const auto& entry) { return !entry.second.empty(); };
    return !closing_ && waiters_ == 0 && std::ranges::any_of(queues_, pending);
  }

  void call_helper() {
    if (!needs_help()) return;
    if (!helper_.joinable()) helper_ = std::thread([this] { help(); });
    if (helper_listening_) doorbell_.ring();
    helper_called_ = true;
    helper_wake_.notify_one();
  }

  void help() {
    // Under this policy, waking up takes an idle core but never preempts a computing rank.
    const sched_param priority{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
    std::unique_lock lock(mutex_);
    while (true) {
      helper_wake_.wait(lock, [&] { return helper_called_ || closing_; });
      if (closing_) return;
      lock.unlock();
      std::this_thread::sleep_for(kHelperDelay);
      lock.lock();
      while (needs_help()) {
        const uint32_t seen = doorbell_.count();
        helper_listening_ = !advance();
        if (!helper_listening_) continue;
        lock.unlock();
        doorbell_.sleep(seen, std::chrono::hours(1));
        lock.lock();
      }
      helper_listening_ = false;
      helper_called_ = false;
    }
  }

  const Roster roster_;
  const std::unique_ptr<Segment> segment_;
  Doorbell& doorbell_;

  std::mutex mutex_;

  std::map<LaneKey, Queue> queues_;
  std::exception_ptr failure_;
  int waiters_ = 0;
  bool closing_ = false;

  std::thread helper_;
  std::condition_variable helper_wake_;
  bool helper_called_ = false;
  bool helper_listening_ = false;
};

}  // namespace

std::shared_ptr<Transport> make_transport(Roster roster, std::unique_ptr<Segment> segment) {
  return std::make_shared<ShmTransport>(std::move(roster), std::move(segment));
}

}  // namespace braid::detail::shm
