#pragma once

#include "comm/session.h"

#include <c10/core/Event.h>

#include <condition_variable>
#include <exception>
#include <list>
#include <mutex>
#include <thread>

namespace braid::detail {

/// Times out the operations that are enqueued on a GPU. It has a thread, since the rank's own may be stuck in any call
/// that waits for that GPU.
class Watchdog {
 public:
  explicit Watchdog(std::shared_ptr<Session> session) : session_(std::move(session)), thread_([this] { run(); }) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// Fails the session, naming `operation`, unless `done` is reached within the timeout. Throws if it has done so.
  void watch(std::shared_ptr<const c10::Event> done, std::string operation);

 private:
  struct Entry {
    std::shared_ptr<const c10::Event> done;
    std::string operation;
    RunningClock::time_point deadline;
  };

  void run();

  const std::shared_ptr<Session> session_;
  std::mutex mutex_;
  std::condition_variable closing_;
  bool closed_ = false;
  std::list<Entry> pending_;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace braid::detail
