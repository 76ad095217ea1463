#include <braid/schedule/schedule.h>

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace braid::schedule {
namespace {

int count_of(const Schedule& schedule, int Action::* field) {
  int largest = -1;
  for (const auto& actions : schedule.ranks) {
    for (const Action& action : actions) largest = std::max(largest, action.*field);
  }
  return largest + 1;
}

}  // namespace

std::string_view to_string(Kind kind) {
  constexpr std::array<std::string_view, 11> kNames = {"F",      "B",      "I",       "W",       "SEND_F",     "RECV_F",
                                                       "SEND_B", "RECV_B", "UNSHARD", "RESHARD", "REDUCE_GRAD"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string to_string(const Action& action) {
  if (action.microbatch == -1) return fmt::format("{}{}", action.stage, to_string(action.kind));
  return fmt::format("{}{}{}", action.stage, to_string(action.kind), action.microbatch);
}

int Schedule::stages() const { return count_of(*this, &Action::stage); }

int Schedule::microbatches() const { return count_of(*this, &Action::microbatch); }

std::vector<int> Schedule::placement() const {
  std::vector<int> rank_of(stages(), -1);
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const Action& action : ranks[rank]) rank_of.at(action.stage) = static_cast<int>(rank);
  }
  return rank_of;
}

bool Schedule::trains() const {
  const auto is_backward = [](const Action& action) { return is_compute(action.kind) && action.kind != Kind::Forward; };
  return std::ranges::any_of(ranks, [&](const auto& actions) { return std::ranges::any_of(actions, is_backward); });
}

}  // namespace braid::schedule
