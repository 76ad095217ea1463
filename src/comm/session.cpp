#include "comm/session.h"

#include <braid/error.h>

#include "monitor/monitor.h"
#include "support/resource_limits.h"
#include "torch_internals/device.h"

#include <c10/core/AutogradState.h>

#include <exception>
#include <numeric>
#include <thread>

namespace braid::detail {

Session::~Session() {
  if (monitor && std::uncaught_exceptions() == 0) monitor->mark_done();
}

void Session::take_device(int64_t place) {
  if (options.device == at::kCPU) return;
  device = at::Device(options.device,
                      chosen_gpu.value_or(static_cast<at::DeviceIndex>(place % device_count(options.device))));
  set_current_device(device);
  // Backward then runs in the thread that calls it, as it does on a CPU. With one device there is nothing to lose.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

void Session::start_monitor(bool one_terminal, const Monitor::Exchange& exchange) {
  const auto abort = [doomed = communicators](const Diagnosis& diagnosis) { doomed->abort(diagnosis.message()); };
  monitor = Monitor::start({rank, hosts, options.timeout, one_terminal, record, abort, key}, address, exchange);
}

RunningClock::time_point Session::deadline() const {
  return RunningClock::now() + std::chrono::duration_cast<RunningClock::duration>(options.timeout);
}

void Session::throw_if_aborted() const {
  if (const Diagnosis* diagnosis = monitor ? monitor->diagnosis() : nullptr) throw Error("{}", diagnosis->message());
  communicators->throw_if_aborted();
  if (aborted) throw Error("rank {} was stopped because another rank failed", rank);
}

bool Session::abandoning() const {
  return aborted || communicators->aborted() || (monitor && monitor->diagnosis() != nullptr) ||
         std::uncaught_exceptions() > 0;
}

void Session::fail(Alarm::Kind kind, const std::string& message) {
  if (monitor) throw Error("{}", monitor->raise(kind, with_limit_named(message)).message());
  const bool holds_back = kind == Alarm::Kind::Loss && !held_back_.exchange(true);
  for (const auto end = RunningClock::now() + grace; holds_back && !aborted && RunningClock::now() < end;) {
    std::this_thread::sleep_for(kWatchInterval);
  }
  const std::string position = record->status().position;
  const std::string cause = position.empty() ? message : fmt::format("{} ({})", message, position);
  communicators->abort(cause);
  throw Error("{}", cause);
}

void Session::time_out(const std::string& awaited) {
  fail(Alarm::Kind::Timeout,
       fmt::format("rank {} timed out after {:g} s waiting for {}", rank, options.timeout.count(), awaited));
}

std::string Roster::describe(Operation operation, uint64_t number) const {
  return describe_operation(to_string(operation), number, name);
}

std::string Roster::describe(const std::vector<int>& members) const {
  std::vector<int> ranks;
  ranks.reserve(members.size());
  for (const int member : members) ranks.push_back(world_ranks[member]);
  return describe_ranks(ranks);
}

Roster whole_job(const std::shared_ptr<Session>& session) {
  Roster roster{session, "world", session->rank, std::vector<int>(session->size)};
  std::iota(roster.world_ranks.begin(), roster.world_ranks.end(), 0);
  return roster;
}

}  // namespace braid::detail
