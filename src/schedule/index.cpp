#include "schedule/index.h"

#include <algorithm>

namespace braid::schedule::detail {

Action counterpart(const Action& transfer) {
  const auto [stage, kind, microbatch] = transfer;
  switch (kind) {
    case Kind::SendForward:
      return {stage + 1, Kind::RecvForward, microbatch};
    case Kind::RecvForward:
      return {stage - 1, Kind::SendForward, microbatch};
    case Kind::SendBackward:
      return {stage - 1, Kind::RecvBackward, microbatch};
    default:
      return {stage + 1, Kind::SendBackward, microbatch};
  }
}

Index::Index(const Schedule& schedule) : trains_(schedule.trains()) {
  const int ranks = static_cast<int>(schedule.ranks.size());
  for (int rank = 0; rank < ranks; ++rank) {
    if (schedule.ranks[rank].empty()) throw Fault({rank}, "rank {} has no actions; every rank needs a stage", rank);
    for (int position = 0; const Action& action : schedule.ranks[rank]) measure(action, {rank, position++});
  }
  if (microbatches_ == 0) throw Fault({}, "the schedule has no compute actions, such as 0F0");
  if (const auto gap = std::ranges::find(placement_, kAbsent); gap != placement_.end()) {
    throw Fault({}, "no rank has stage {}; stages count from 0, and the last is {}", gap - placement_.begin(),
                stages() - 1);
  }

  positions_.assign(placement_.size() * microbatches_ * kKinds, kAbsent);
  for (int rank = 0; rank < ranks; ++rank) {
    for (int position = 0; const Action& action : schedule.ranks[rank]) {
      if (action.microbatch >= 0 && std::exchange(positions_[slot(action)], position) != kAbsent) {
        throw Fault({rank, position}, "rank {}: {} is repeated", rank, to_string(action));
      }
      ++position;
    }
  }
}

void Index::measure(const Action& action, Place place) {
  const auto require = [&](bool holds, std::string_view rule) {
    if (!holds) throw Fault(place, "rank {}: {} {}", place.rank, to_string(action), rule);
  };
  require(action.stage >= 0, "has a negative stage");
  if (is_compute(action.kind) || is_transfer(action.kind)) {
    require(action.microbatch >= 0, "needs a microbatch number, from 0 up");
  } else {
    require(action.microbatch == -1, "is for the whole stage, and takes no microbatch number");
  }

  const int64_t stage_count = std::max(int64_t{stages()}, int64_t{action.stage} + 1);
  const int64_t microbatch_count = std::max(int64_t{microbatches_}, int64_t{action.microbatch} + 1);
  if (stage_count > kMaxStages || stage_count * microbatch_count > kMaxStageMicrobatches) {
    throw Fault(place, "rank {}: {} is beyond the limits of {} stages, and {} for stages times microbatches",
                place.rank, to_string(action), kMaxStages, kMaxStageMicrobatches);
  }
  placement_.resize(stage_count, kAbsent);
  microbatches_ = static_cast<int>(microbatch_count);
  has_transfers_ |= is_transfer(action.kind);

  const int owner = std::exchange(placement_[action.stage], place.rank);
  if (owner != kAbsent && owner != place.rank) {
    throw Fault(place, "rank {}: {} belongs to stage {}, which is on rank {}; a stage stays on one rank", place.rank,
                to_string(action), action.stage, owner);
  }
}

Action Index::backward(int stage, int microbatch) const {
  if (const Action input{stage, Kind::Input, microbatch}; has(input)) return input;
  if (const Action weight{stage, Kind::Weight, microbatch}; stage == 0 && has(weight)) return weight;
  return {stage, Kind::Backward, microbatch};
}

std::optional<Action> Index::send_after(const Action& compute) const {
  const auto [stage, kind, microbatch] = compute;
  if (kind == Kind::Forward && stage + 1 < stages()) return Action{stage, Kind::SendForward, microbatch};
  if (stage > 0 && compute == backward(stage, microbatch)) return Action{stage, Kind::SendBackward, microbatch};
  return std::nullopt;
}

std::optional<Action> Index::receive_before(const Action& compute) const {
  const auto [stage, kind, microbatch] = compute;
  if (kind == Kind::Forward && stage > 0) return Action{stage, Kind::RecvForward, microbatch};
  if (stage + 1 < stages() && compute == backward(stage, microbatch)) {
    return Action{stage, Kind::RecvBackward, microbatch};
  }
  return std::nullopt;
}

}  // namespace braid::schedule::detail
