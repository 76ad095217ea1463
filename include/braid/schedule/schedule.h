#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace braid::schedule {

/// The largest schedule that is accepted.
inline constexpr int kMaxStages = 4096;
inline constexpr int kMaxStageMicrobatches = 1 << 21;  ///< stages times microbatches

enum class Kind : uint8_t {
  Forward,       ///< F
  Backward,      ///< B: the gradients of a stage's inputs and of its parameters
  Input,         ///< I: the gradients of its inputs only
  Weight,        ///< W: those of its parameters, after I. Stage 0 sends no gradient, so there W may stand alone for B
  SendForward,   ///< SEND_F: the stage's outputs, to the next stage
  RecvForward,   ///< RECV_F: the stage's inputs, from the stage before
  SendBackward,  ///< SEND_B: the gradients of the stage's inputs, to the stage before
  RecvBackward,  ///< RECV_B: the gradients of the stage's outputs, from the next stage
  Unshard,       ///< UNSHARD: gather the stage's parameters
  Reshard,       ///< RESHARD: free the gathered parameters
  ReduceGrad,    ///< REDUCE_GRAD: reduce the stage's gradients over its data-parallel ranks, once a step
};

/// F, B, I or W.
constexpr bool is_compute(Kind kind) { return kind <= Kind::Weight; }

/// A SEND or a RECV.
constexpr bool is_transfer(Kind kind) { return kind >= Kind::SendForward && kind <= Kind::RecvBackward; }

struct Action {
  int stage = 0;
  Kind kind = Kind::Forward;
  int microbatch = -1;  ///< -1 for Unshard, Reshard and ReduceGrad

  bool operator==(const Action&) const = default;
};

/// The spelling in a CSV file: "SEND_F"; "2F0", "1SEND_B3", "0UNSHARD".
std::string_view to_string(Kind kind);
std::string to_string(const Action& action);

/// One step of a pipeline: the actions that each rank runs, in order.
struct Schedule {
  std::vector<std::vector<Action>> ranks;

  /// One more than the largest stage, or microbatch, of any action.
  int stages() const;
  int microbatches() const;

  /// The rank of each stage; -1 for a stage without actions, which `check` refuses.
  std::vector<int> placement() const;

  /// Whether there are backward actions. In a checked schedule, every microbatch of every stage then has its own.
  bool trains() const;

  bool operator==(const Schedule&) const = default;
};

}  // namespace braid::schedule
