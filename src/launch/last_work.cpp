#include "launch/last_work.h"

#include "monitor/monitor.h"
#include "monitor/reports.h"

#include <condition_variable>
#include <future>
#include <mutex>

namespace braid::detail {
namespace {

std::mutex last_work_mutex;

std::function<void()>& last_work() {
  static std::function<void()> work;
  return work;
}

/// A timeout that is short, so that a stall is noticed soon, must not cut a save off.
std::chrono::duration<double> patience_for_last_work() {
  constexpr std::chrono::duration<double> kLeast = std::chrono::minutes(5);
  const auto monitor = Monitor::current();
  return monitor ? std::max(monitor->timeout(), kLeast) : kLeast;
}

}  // namespace

void set_last_work(std::function<void()> work) {
  const std::scoped_lock lock(last_work_mutex);
  last_work() = std::move(work);
}

void do_last_work() {
  std::unique_lock lock(last_work_mutex);
  if (!last_work()) return;
  std::packaged_task<void()> task(last_work());
  lock.unlock();
  const std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  done.wait_for(patience_for_last_work());
}

BusySignal::BusySignal(std::function<void()> beat)
    : thread_([beat = std::move(beat)](const std::stop_token& stop) {
        const auto end = std::chrono::steady_clock::now() + patience_for_last_work();
        std::mutex mutex;
        std::unique_lock lock(mutex);
        for (std::condition_variable_any stopped; std::chrono::steady_clock::now() < end;) {
          send_report({.kind = Report::Kind::Busy});
          beat();
          if (stopped.wait_for(lock, stop, std::chrono::milliseconds(500), [&] { return stop.stop_requested(); }))
            return;
        }
      }) {}

}  // namespace braid::detail
