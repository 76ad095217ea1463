#pragma once

#include <braid/error.h>
#include <braid/schedule/schedule.h>

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

namespace braid::schedule::detail {

inline constexpr int kAbsent = -1;

/// Where an action stands: `schedule.ranks[rank][position]`. One that is missing has no position, or no rank either.
struct Place {
  int rank = kAbsent;
  int position = kAbsent;
};

/// What the checker throws. It knows the place at fault, so that a reader of files can add the line and column.
class Fault : public UsageError {
 public:
  template <typename... Args>
  Fault(Place place, fmt::format_string<Args...> message, Args&&... args)
      : UsageError(message, std::forward<Args>(args)...), place_(place) {}

  Place place() const { return place_; }

 private:
  Place place_;
};

/// The RECV that meets a SEND, and the SEND that meets a RECV.
Action counterpart(const Action& transfer);

/// Finds any action of a schedule in constant time.
class Index {
 public:
  /// Throws a Fault for a number out of range, an empty rank, a stage on no rank or on two, or a repeated action.
  explicit Index(const Schedule& schedule);

  int stages() const { return static_cast<int>(placement_.size()); }
  int microbatches() const { return microbatches_; }
  int rank(int stage) const { return placement_[stage]; }
  bool trains() const { return trains_; }
  bool has_transfers() const { return has_transfers_; }

  /// For compute actions and transfers.
  Place find(const Action& action) const { return {rank(action.stage), positions_[slot(action)]}; }
  bool has(const Action& action) const { return positions_[slot(action)] != kAbsent; }

  /// Whether `stage` and `stage + 1` both exist, on different ranks.
  bool crosses(int stage) const { return stage >= 0 && stage + 1 < stages() && rank(stage) != rank(stage + 1); }

  /// The action that begins a microbatch's backward pass through a stage: its B, its I, or a W that stands alone.
  Action backward(int stage, int microbatch) const;

  /// The SEND that would carry a compute action's result to the adjacent stage, wherever that stage is.
  std::optional<Action> send_after(const Action& compute) const;

  /// The RECV that would bring a compute action what it needs from the adjacent stage, wherever that stage is.
  std::optional<Action> receive_before(const Action& compute) const;

  /// A number below `slots()` that is different for every compute action and transfer.
  size_t slot(const Action& action) const {
    return (((static_cast<size_t>(action.stage) * microbatches_) + action.microbatch) * kKinds) +
           static_cast<size_t>(action.kind);
  }
  size_t slots() const { return positions_.size(); }

 private:
  static constexpr size_t kKinds = static_cast<size_t>(Kind::RecvBackward) + 1;

  void measure(const Action& action, Place place);

  std::vector<int> placement_;
  std::vector<int> positions_;
  int microbatches_ = 0;
  bool trains_;
  bool has_transfers_ = false;
};

/// The part of `check` that needs no run: every action is there, and each rank has its own in a possible order.
Index check_lists(const Schedule& schedule);

}  // namespace braid::schedule::detail
