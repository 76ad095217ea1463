#pragma once

#include <braid/checkpoint/state.h>

#include "config/config.h"
#include "run/metrics.h"

#include <cmath>
#include <deque>

namespace braid::train {

/// Decides which steps training.skip_bad_steps skips. It judges by the global loss and norm, which have the same bits
/// on every rank, so all ranks decide alike without communicating.
class BadSteps {
 public:
  /// A step is compared with so many steps before it, and with no fewer than `kLeastSteps`.
  static constexpr size_t kWindow = 32;
  static constexpr size_t kLeastSteps = 8;

  /// After so many steps in a row that are not finite, the run has diverged.
  static constexpr int64_t kMostNotFinite = 10;

  /// `config` must outlive this object.
  explicit BadSteps(const Config& config) : config_(config) {}

  /// Why the step is to be skipped. Empty if it is not.
  std::string judge(const Metrics& metrics) const;

  /// Takes note of a finished step. A skipped spike counts too, so a norm that has risen for good is soon the usual
  /// one.
  void record(const Metrics& metrics);

  /// Whether the last step that has been noted was not finite, so that the weights may be damaged.
  bool may_be_diverging() const { return !norms_.empty() && !std::isfinite(norms_.back()); }

  /// Adds the steps that have been noted, so that a resumed run decides as an uninterrupted one does.
  void add_to(State& state);

 private:
  const Config& config_;
  std::deque<double> norms_;  // Of the last steps, oldest first. NaN for one that was not finite.
};

}  // namespace braid::train
