#pragma once

#include "comm/transport.h"

#include <c10/core/Event.h>

#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <thread>

namespace braid::detail {

/// An operation on the GPU.
struct Launch {
  Launch(const Request& request, BackendPointer backend, c10::DeviceType device, Future agreed)
      : entry(request.entry),
        is_receive(request.operation == Operation::Recv),
        backend(std::move(backend)),
        comparison(std::make_shared<const Future>(std::move(agreed))),
        done(device) {}

  Record::Entry entry;
  bool is_receive;
  BackendPointer backend;
  /// The hosts' comparison of their calls, which runs beside the operation.
  std::shared_ptr<const Future> comparison;
  c10::Event done;
  std::atomic<bool> is_enqueued = false;  ///< Set once `done` has been recorded.
};

/// Follows a group's operations until the GPU has finished them, and fails the session if one fails or takes longer
/// than the timeout. The watchdog has a thread, since the rank's own may be stuck in any call that waits for that GPU.
class Watchdog {
 public:
  explicit Watchdog(std::shared_ptr<Session> session) : session_(std::move(session)), thread_([this] { run(); }) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  void watch(std::shared_ptr<const Launch> launch);
  /// Notes that a stream now waits for `launch`. Until it is done, the rank's record shows the rank as waiting for it.
  void note_wait(const Launch& launch);

  /// What is left after `drain`.
  enum class Left : uint8_t { Nothing, UnwantedReceives, Work };
  /// Waits for the operations, other than receives for which nobody has waited. If the rank is failing, the call gives
  /// up after a second.
  Left drain();

 private:
  struct Pending {
    std::shared_ptr<const Launch> launch;
    RunningClock::time_point deadline;
    std::optional<Record::Waiting> waiting;
  };

  void run();
  bool is_done(const Pending& pending) const;
  void look(std::unique_lock<std::mutex>& lock);

  const std::shared_ptr<Session> session_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool closed_ = false;
  bool draining_ = false;
  std::list<Pending> pending_;
  std::thread thread_;
};

}  // namespace braid::detail
