#include "launch/last_work.h"

#include "monitor/monitor.h"
#include "monitor/reports.h"
#include "support/signals.h"
#include "support/unfinished.h"

#include <semaphore.h>

#include <condition_variable>
#include <future>
#include <mutex>

namespace braid::detail {
namespace {

std::mutex last_work_mutex;
std::atomic<bool> termination_came = false;
sem_t termination_wakes;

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

DeferredTermination::DeferredTermination() {
  const auto monitor = Monitor::current();
  sigaction(SIGTERM, nullptr, &replaced_);
  if (!monitor || (replaced_.sa_handler != SIG_DFL && replaced_.sa_handler != Unfinished::remove_all_and_end)) return;
  sem_init(&termination_wakes, 0, 0);
  thread_ = std::thread([monitor] {
    while (sem_wait(&termination_wakes) != 0) continue;
    if (!termination_came) return;
    // The monitor of a large job takes two seconds to find a death.
    const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(2500);
    while (monitor->diagnosis() == nullptr && std::chrono::steady_clock::now() < end)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    if (monitor->diagnosis() != nullptr) do_last_work();
    Unfinished::remove_all_and_end(SIGTERM);
  });
  handle_signal(SIGTERM, [](int /*signal*/, siginfo_t* /*info*/, void* /*context*/) {
    termination_came = true;
    sem_post(&termination_wakes);
  });
}

DeferredTermination::~DeferredTermination() {
  if (!thread_.joinable()) return;
  sigaction(SIGTERM, &replaced_, nullptr);
  sem_post(&termination_wakes);
  thread_.join();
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
