#pragma once

#include <braid/comm/group.h>

#include <c10/util/FunctionRef.h>

#include <exception>

namespace braid::train {

/// The reasons to stop that can reach one rank while the model is in a state worth saving: a stop signal, and an error
/// in reading data or writing the log. The ranks agree on them between steps, so that all can save before they end.
class Interruptions {
 public:
  explicit Interruptions(Group world) : world_(std::move(world)) {}

  /// Runs `work`, which calls no collective. If it throws, the job stops at the next `agree`.
  void guard(c10::function_ref<void()> work);

  /// Collective. Tells every rank of any rank's reason to stop, and returns whether any rank `votes`.
  bool agree(bool votes = false);

  /// Whether the ranks have agreed to stop.
  bool stopping() const { return stopping_; }
  /// Whether an error is among their reasons.
  bool failed() const { return failed_; }
  /// Collective. Throws, on every rank, the first error that `guard` caught on the lowest rank that has one.
  void rethrow() const;

 private:
  Group world_;
  std::exception_ptr error_;
  bool stopping_ = false;
  bool failed_ = false;
};

}  // namespace braid::train
