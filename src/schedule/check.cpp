#include <braid/schedule/check.h>

#include "schedule/index.h"
#include "schedule/play.h"

#include <string_view>
#include <vector>

namespace braid::schedule {
namespace detail {
namespace {

/// The rules for the actions of one microbatch at one stage.
class MicrobatchRules {
 public:
  MicrobatchRules(const Index& index, int stage, int microbatch)
      : index_(index), stage_(stage), microbatch_(microbatch) {}

  void check() const {
    require(Kind::Forward);
    const Kind backward = index_.backward(stage_, microbatch_).kind;
    if (index_.trains()) {
      if (has(Kind::Backward)) {
        for (const Kind half : {Kind::Input, Kind::Weight}) forbid(half, "repeats a part of that microbatch's B");
      } else if (has(Kind::Input) || has(Kind::Weight)) {
        require(Kind::Weight);
        if (stage_ > 0) require(Kind::Input);
      } else {
        require(Kind::Backward);
      }
      order(Kind::Forward, backward);
      order(Kind::Input, Kind::Weight);
    }
    if (index_.has_transfers()) {
      for (const Kind kind : {Kind::RecvForward, Kind::SendForward, Kind::RecvBackward, Kind::SendBackward}) {
        check_transfer(kind);
      }
      order(Kind::RecvForward, Kind::Forward);
      order(Kind::Forward, Kind::SendForward);
      order(Kind::RecvBackward, backward);
      order(backward, Kind::SendBackward);
    }
  }

 private:
  Action action(Kind kind) const { return {stage_, kind, microbatch_}; }
  bool has(Kind kind) const { return index_.has(action(kind)); }

  Fault fault(Kind kind, std::string_view complaint) const {
    const Place place = index_.find(action(kind));
    return {place, "rank {}: {} {}", place.rank, to_string(action(kind)), complaint};
  }

  void require(Kind kind, std::string_view complaint = "is missing") const {
    if (!has(kind)) throw fault(kind, complaint);
  }

  void forbid(Kind kind, std::string_view complaint) const {
    if (has(kind)) throw fault(kind, complaint);
  }

  void order(Kind first, Kind second) const {
    if (has(second) && index_.find(action(second)).position < index_.find(action(first)).position) {
      throw fault(second, fmt::format("is misordered: it must come after {}", to_string(action(first))));
    }
  }

  void check_transfer(Kind kind) const {
    const int peer = counterpart(action(kind)).stage;
    if (peer < 0 || peer == index_.stages()) {
      forbid(kind, "has no stage at its other end");
    } else if (index_.rank(peer) == index_.rank(stage_)) {
      forbid(kind, "must go: stages on the same rank need no transfer");
    } else if (!index_.trains() && (kind == Kind::SendBackward || kind == Kind::RecvBackward)) {
      forbid(kind, "must go: the schedule has no backward actions");
    } else {
      require(kind, "is missing; give every transfer, or none");
    }
  }

  const Index& index_;
  int stage_;
  int microbatch_;
};

/// Follows a stage's parameters and gradients through its rank's list.
class ShardingRules {
 public:
  /// Sees every action of the stage before `check` sees any.
  void count(const Action& action) {
    if (action.kind == Kind::Unshard) gathered_ = false;
    if (action.kind == Kind::Backward || action.kind == Kind::Weight) ++gradients_left_;
  }

  void check(const Action& action, Place place, bool trains) {
    const auto require = [&](bool holds, std::string_view complaint) {
      if (!holds) throw Fault(place, "rank {}: {} {}", place.rank, to_string(action), complaint);
    };
    if (action.kind == Kind::Unshard) {
      require(!std::exchange(gathered_, true), "is repeated, with no RESHARD between");
    } else if (action.kind == Kind::ReduceGrad) {
      require(trains, "must go: the schedule has no backward actions");
      require(gradients_left_ == 0, "is misordered: it must come after the stage's last B or W");
      require(!std::exchange(reduced_, true), "is repeated");
    } else if (!is_transfer(action.kind)) {
      require(gathered_, "is misordered: the stage is sharded there, so an UNSHARD must come first");
      if (action.kind == Kind::Reshard) gathered_ = false;
      if (action.kind == Kind::Backward || action.kind == Kind::Weight) --gradients_left_;
    }
  }

 private:
  bool gathered_ = true;  // a stage without an UNSHARD gets one before its first compute action
  bool reduced_ = false;
  int gradients_left_ = 0;
};

}  // namespace

Index check_lists(const Schedule& schedule) {
  Index index(schedule);
  for (int stage = 0; stage < index.stages(); ++stage) {
    for (int microbatch = 0; microbatch < index.microbatches(); ++microbatch) {
      MicrobatchRules(index, stage, microbatch).check();
    }
  }
  std::vector<ShardingRules> sharding(index.stages());
  for (const auto& actions : schedule.ranks) {
    for (const Action& action : actions) sharding[action.stage].count(action);
    for (int position = 0; const Action& action : actions) {
      sharding[action.stage].check(action, {index.rank(action.stage), position++}, index.trains());
    }
  }
  return index;
}

}  // namespace detail

void check(const Schedule& schedule) { detail::play(schedule, detail::check_lists(schedule), {StageCosts{}}); }

}  // namespace braid::schedule
