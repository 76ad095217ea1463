#pragma once

#include <cstdint>
#include <optional>

namespace braid::train {

/// One step of the whole job: a line of metrics.jsonl.
struct Metrics {
  int64_t step = 0;
  double loss = 0;
  bool has_targets = true;  ///< Without any, the loss is 0.
  double grad_norm = 0;     ///< Before clipping.
  double lr = 0;
  double tokens_per_second = 0;
  double peak_memory_mb = 0;              ///< Of the largest rank.
  std::optional<double> validation_loss;  ///< After the step, if it is one that has a validation.
};

}  // namespace braid::train
