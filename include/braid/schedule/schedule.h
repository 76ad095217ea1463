#pragma once

/// \file
/// A pipeline schedule: the actions of each rank in one step.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace braid::schedule {

/// The most stages that a schedule can have.
inline constexpr int kMaxStages = 4096;
inline constexpr int kMaxStageMicrobatches = 1 << 21;  ///< The limit on stages times microbatches.

/// The kinds of action, with their spellings in a CSV file.
enum class Kind : uint8_t {
  Forward,       ///< F: a stage's forward pass
  Backward,      ///< B: the gradients of a stage's inputs and of its parameters
  Input,         ///< I: the gradients of a stage's inputs only
  Weight,        ///< W: the gradients of a stage's parameters, after I. In stage 0, W may stand alone for B
  SendForward,   ///< SEND_F: the stage's outputs, to the next stage
  RecvForward,   ///< RECV_F: the stage's inputs, from the stage before
  SendBackward,  ///< SEND_B: the gradients of the stage's inputs, to the stage before
  RecvBackward,  ///< RECV_B: the gradients of the stage's outputs, from the next stage
  Unshard,       ///< UNSHARD: gather the stage's parameters
  Reshard,       ///< RESHARD: free the gathered parameters
  ReduceGrad,    ///< REDUCE_GRAD: reduce the stage's gradients over its data-parallel ranks, once a step
};

/// Whether `kind` is F, B, I or W.
constexpr bool is_compute(Kind kind) { return kind <= Kind::Weight; }

/// Whether `kind` is a SEND or a RECV.
constexpr bool is_transfer(Kind kind) { return kind >= Kind::SendForward && kind <= Kind::RecvBackward; }

/// One thing that a rank does for one stage, such as the forward pass of one microbatch.
struct Action {
  int stage = 0;              ///< The stage's index in the whole model, from 0.
  Kind kind = Kind::Forward;  ///< What the rank does for that stage.
  int microbatch = -1;        ///< The microbatch's index, or -1 for Unshard, Reshard and ReduceGrad.

  /// Whether the stage, the kind and the microbatch are all equal.
  bool operator==(const Action&) const = default;
};

/// Returns the kind's spelling in a CSV file, such as "F" or "SEND_F".
std::string_view to_string(Kind kind);
/// Returns the action's cell in a CSV file, such as "2F0", "1SEND_B3" or "0UNSHARD".
std::string to_string(const Action& action);

/// One step of a pipeline: the actions that each rank runs, in order.
struct Schedule {
  std::vector<std::vector<Action>> ranks;  ///< For each rank, its actions in the order in which it runs them.

  /// The number of stages: one more than the largest stage in any action.
  int stages() const;
  /// The number of microbatches: one more than the largest microbatch in any action.
  int microbatches() const;

  /// The rank of each stage; -1 for a stage without actions, which `check` refuses.
  std::vector<int> placement() const;

  /// Whether the schedule has backward actions. A checked schedule then has them for every stage and microbatch.
  bool trains() const;

  /// Whether every rank has the same actions in the same order.
  bool operator==(const Schedule&) const = default;
};

}  // namespace braid::schedule
