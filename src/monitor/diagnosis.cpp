#include "monitor/diagnosis.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

namespace braid::detail {
namespace {

class Diagnose {
 public:
  explicit Diagnose(const Evidence& evidence) : evidence_(evidence), alarm_(evidence.alarm) {}

  Diagnosis diagnosis() const {
    Diagnosis diagnosis = blame();
    diagnosis.status = alarm_.status;
    diagnosis.absent = evidence_.silent;
    if (alarm_.kind != Alarm::Kind::Failure) diagnosis.absent.push_back(diagnosis.rank);
    for (const auto& [rank, status] : evidence_.ranks) {
      if (status.done && rank != alarm_.rank) diagnosis.absent.push_back(rank);
    }
    // Bad input is the same wherever it is met.
    if (alarm_.status != 2) diagnosis.context = whereabouts(diagnosis.rank) + waits_for(diagnosis.rank);
    return diagnosis;
  }

 private:
  const Status& status_of(int rank) const {
    static const Status unknown;
    const auto found = evidence_.ranks.find(rank);
    return found == evidence_.ranks.end() ? unknown : found->second;
  }

  bool is_silent(int rank) const { return std::ranges::binary_search(evidence_.silent, rank); }

  /// Those that hold a rank up: the other end of its transfer, or the members that have not come to its collective.
  std::vector<int> awaited(int rank) const {
    const Status::Wait& wait = status_of(rank).wait;
    if (wait.operation.empty()) return {};
    if (wait.peer >= 0) return {wait.peer};
    std::vector<int> late;
    // A host runs ahead of its GPU, so a member may have called the collective and yet be stuck in an earlier one.
    std::vector<int> held_up;
    for (const auto& [other, status] : evidence_.ranks) {
      const auto entered = status.entered.find(wait.group);
      if (other == rank || entered == status.entered.end()) continue;
      if (entered->second < wait.number || is_silent(other)) late.push_back(other);
      if (!status.wait.operation.empty() && status.wait.group != wait.group) held_up.push_back(other);
    }
    return late.empty() ? held_up : late;
  }

  Diagnosis blame() const {
    const int rank = alarm_.rank;
    if (alarm_.kind == Alarm::Kind::Failure) {
      const std::string name = fmt::format("rank {}", rank);
      const bool as_is = alarm_.status == 2 || alarm_.message.starts_with(name + " ");
      return {.rank = rank, .headline = as_is ? alarm_.message : name + ": " + alarm_.message};
    }
    if (alarm_.kind == Alarm::Kind::Death) {
      const bool oom = std::ranges::any_of(evidence_.ranks, [&](const auto& other) {
        return other.second.oom && evidence_.hosts[other.first] == evidence_.hosts[rank];
      });
      return {.rank = rank, .headline = oom ? describe_oom_kill(rank) : fmt::format("rank {} has died", rank)};
    }
    if (const auto& silent = evidence_.silent; !silent.empty()) {
      return {.rank = silent.front(),
              .headline = fmt::format("{} stalled or got cut off, and the job timed out after {:g} s",
                                      describe_ranks(silent), evidence_.timeout)};
    }
    return follow_waits();
  }

  Diagnosis follow_waits() const {
    std::vector<int> chain = {alarm_.rank};
    std::set<int> in_chain = {alarm_.rank};
    for (std::vector<int> next = awaited(chain.back()); !next.empty(); next = awaited(chain.back())) {
      if (!in_chain.insert(next.front()).second) {
        const auto again = std::ranges::find(chain, next.front());
        return {.rank = *again,
                .headline = fmt::format("{} wait for each other, and timed out after {:g} s; they must make the same "
                                        "calls in the same order",
                                        describe_ranks({again, chain.end()}), evidence_.timeout)};
      }
      chain.push_back(next.front());
    }
    const int last = chain.back();
    if (chain.size() == 1 || !status_of(last).wait.operation.empty()) return {.rank = last, .headline = alarm_.message};
    if (alarm_.kind == Alarm::Kind::Loss) {
      return {.rank = last, .headline = fmt::format("rank {} has ended while others still need it", last)};
    }
    return {
        .rank = last,
        .headline = fmt::format("rank {} has stalled, and rank {} timed out after {:g} s; if it is only slow, raise "
                                "the timeout",
                                last, alarm_.rank, evidence_.timeout)};
  }

  std::string whereabouts(int rank) const {
    const Status& status = status_of(rank);
    std::string text = fmt::format("Rank {} was on host '{}'", rank, status.host);
    if (!status.position.empty()) text += ", in " + status.position;
    if (status.recent.empty() || alarm_.kind == Alarm::Kind::Failure) return text;
    text += fmt::format(", and had last begun {}", fmt::join(status.recent, ", then "));
    return text;
  }

  /// The first few waits, of which those for `culprit` come first.
  std::string waits_for(int culprit) const {
    constexpr size_t kShown = 4;
    constexpr size_t kLookedAt = 256;
    std::vector<std::string> direct;
    std::vector<std::string> others;
    size_t waiting = 0;
    for (const auto& [rank, status] : evidence_.ranks) {
      if (status.wait.operation.empty() || is_silent(rank) || ++waiting > kLookedAt) continue;
      const std::vector<int> late = awaited(rank);
      (std::ranges::count(late, culprit) > 0 ? direct : others)
          .push_back(fmt::format("rank {}{} in {}{}", rank, late.empty() ? "" : " for " + describe_ranks(late),
                                 status.wait.operation, status.position.empty() ? "" : " (" + status.position + ")"));
    }
    if (waiting == 0) return "";
    direct.insert(direct.end(), others.begin(), others.end());
    direct.resize(std::min(waiting, kShown));
    if (waiting > kShown) direct.push_back(fmt::format("and {} more", waiting - kShown));
    return fmt::format(". Waiting: {}", fmt::join(direct, "; "));
  }

  const Evidence& evidence_;
  const Alarm& alarm_;
};

}  // namespace

Diagnosis diagnose(const Evidence& evidence) { return Diagnose(evidence).diagnosis(); }

std::string describe_oom_kill(int rank) {
  return fmt::format(
      "rank {} was killed because its host ran out of memory; use smaller microbatches, recomputation or "
      "more shards",
      rank);
}

}  // namespace braid::detail
