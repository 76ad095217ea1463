#include "job/epochs.h"

#include <ATen/ceil_div.h>

#include <algorithm>
#include <cmath>

namespace braid::train {
namespace {

int64_t samples_in_run(const Config& config, int64_t samples_per_epoch) {
  return std::max<int64_t>(std::llround(config.training.epochs * static_cast<double>(samples_per_epoch)), 1);
}

}  // namespace

Range batch_at(const Config& config, int64_t samples_per_epoch, int64_t cursor) {
  if (config.training.epochs == 0) return {cursor, config.training.global_batch};
  int64_t length = std::min(config.training.global_batch, samples_per_epoch - (cursor % samples_per_epoch));
  // `braid verify` takes its steps however few the run has.
  if (const int64_t left = samples_in_run(config, samples_per_epoch) - cursor; left > 0)
    length = std::min(length, left);
  return {cursor, length};
}

int64_t steps_to_last_epoch(const Config& config, int64_t samples_per_epoch, int64_t cursor) {
  const auto steps_for = [&](int64_t samples) { return at::ceil_div(samples, config.training.global_batch); };
  const int64_t left = std::max<int64_t>(samples_in_run(config, samples_per_epoch) - cursor, 0);
  const int64_t in_this_epoch = std::min(left, samples_per_epoch - (cursor % samples_per_epoch));
  const auto [whole_epochs, rest] = std::div(left - in_this_epoch, samples_per_epoch);
  return steps_for(in_this_epoch) + (whole_epochs * steps_for(samples_per_epoch)) + steps_for(rest);
}

}  // namespace braid::train
