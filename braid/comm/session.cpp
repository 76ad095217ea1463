#include <braid/base/error.h>
#include <braid/comm/session.h>

#include <fmt/ranges.h>

#include <exception>
#include <thread>

namespace braid::detail {

Clock::time_point Session::deadline() const {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(options.timeout);
}

void Session::throw_if_aborted() const {
  if (aborted) throw Error("rank {} was stopped because another rank failed", rank);
}

bool Session::abandoning() const { return aborted || std::uncaught_exceptions() > 0; }

void Session::yield_to_cause() {
  if (yielded_.exchange(true)) return;
  for (const auto end = Clock::now() + grace; !aborted && Clock::now() < end;) {
    std::this_thread::sleep_for(kWatchInterval);
  }
}

std::string Roster::describe(Operation operation, uint64_t number) const {
  return fmt::format("{} #{} of group '{}'", to_string(operation), number, name);
}

std::string Roster::describe(const std::vector<int>& members) const {
  std::vector<int> ranks;
  ranks.reserve(members.size());
  for (const int member : members) ranks.push_back(world_ranks[member]);
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "));
}

}  // namespace braid::detail
