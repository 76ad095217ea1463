#pragma once

// The space that the planner searches, but for the pipeline's schedule and stages.

#include "plan/estimate.h"

#include <array>
#include <string>
#include <vector>

namespace braid::train {

/// The values of `training.recompute`, by `Choice::recompute`.
inline constexpr std::array kRecomputeModes = {"none", "selective", "full"};

/// Whether a plan must leave the key as the job has it.
bool is_fixed(const Config& config, const std::string& key);

/// The values that a plan may give a key: the job's `own` alone if the key is fixed.
template <typename T>
std::vector<T> values_of(const Config& config, const std::string& key, T own, std::vector<T> free) {
  return is_fixed(config, key) ? std::vector<T>{std::move(own)} : std::move(free);
}

/// Every choice for `parallel.auto` ranks that the trainer accepts and that has the job's fixed keys. Of two choices
/// that differ only in cp or ep, the one with the smaller degree comes first.
std::vector<Choice> all_choices(const Model& model, const Config& config, const Machine& machine);

}  // namespace braid::train
