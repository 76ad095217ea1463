#pragma once

#include <nlohmann/json.hpp>

#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace braid::train {

/// One rank's memory, time and work in a step.
struct RankLoad {
  double peak_bytes = 0;
  double busy_seconds = 0;  ///< All but the time that it waited for others.
  double work = 0;          ///< The cost of its layers, times its samples.
};

/// What the router of one block has done with a global batch.
struct BlockLoad {
  std::string block;
  std::vector<int64_t> counts;  ///< The tokens that have gone to each expert.
  double balance_loss = 0;      ///< Without its coefficient.
};

/// The loss of each validation set, by its name. Empty if there was no validation, or if it was interrupted.
using ValidationLosses = std::map<std::string, double>;

/// One step of the whole job: a line of metrics.jsonl.
struct Metrics {
  int64_t step = 0;
  int64_t tokens = 0;          ///< The global batch's, without padding.
  int64_t trained_tokens = 0;  ///< Its targets that count in the loss.
  double loss = 0;
  double grad_norm = 0;  ///< Before clipping.
  double lr = 0;
  double tokens_per_second = 0;
  std::optional<double> mfu;    ///< From 0 to 1, if the devices' peak is known.
  double peak_memory_mb = 0;    ///< The largest peak memory of any rank.
  ValidationLosses validation;  ///< After the step.
  std::string skipped;          ///< Why training.skip_bad_steps has left the update out, if it has.
  std::vector<RankLoad> ranks;
  std::vector<BlockLoad> routed_blocks;  ///< In the model's order.
  bool records_expert_loads = false;     ///< Whether the run's files get each expert's count in this step.

  /// The mean over the `routed_blocks`.
  double balance_loss() const;
  /// The count of the busiest expert of any block, divided by that block's mean count.
  double max_expert_load() const;

  /// A step without any has no loss, and makes no update.
  bool has_targets() const { return trained_tokens > 0; }

  bool is_finite() const { return std::isfinite(loss) && std::isfinite(grad_norm); }

  /// The step's line of metrics.jsonl.
  nlohmann::ordered_json to_json() const;
};

/// Adds the fields of a validation to such a line.
void add_validation(nlohmann::ordered_json& line, const ValidationLosses& losses);
/// Whether `add_validation` has added a loss to the line.
bool has_validation(const nlohmann::ordered_json& line);

}  // namespace braid::train
