#pragma once

#include "config/config.h"

namespace braid::train {

/// The step at which the learning rate stops decaying.
int64_t decay_end(const Config& config);

/// The learning rate of a step, counted from 1. Decay would reach its floor one step after its last.
double learning_rate(const Config& config, int64_t step);

/// `config` with the values that optimizer.decay_end and optimizer.decay_steps have when they are not set. With a
/// constant rate, the keys of the decay are cleared. Two jobs with one curve then have the same `optimizer` keys.
Config with_explicit_decay(Config config);

/// Throws a UsageError for a warm-up and a decay that do not fit together. Returns notices about keys without effect.
std::vector<std::string> check_lr_schedule(const Config& config);

}  // namespace braid::train
