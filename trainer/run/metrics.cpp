#include "run/metrics.h"

#include "report/expert_loads.h"

#include <algorithm>
#include <numeric>

namespace braid::train {
namespace {

constexpr const char* kValidationLoss = "validation_loss";

void add_routing(nlohmann::ordered_json& line, const Metrics& metrics) {
  line["balance_loss"] = metrics.has_targets() ? nlohmann::ordered_json(metrics.balance_loss()) : nullptr;
  line["max_expert_load"] = metrics.max_expert_load();
  if (!metrics.records_expert_loads) return;
  for (const BlockLoad& load : metrics.routed_blocks) line[report::kExpertLoadField][load.block] = load.counts;
}

}  // namespace

double Metrics::balance_loss() const {
  double sum = 0;
  for (const BlockLoad& load : routed_blocks) sum += load.balance_loss;
  return sum / static_cast<double>(routed_blocks.size());
}

double Metrics::max_expert_load() const {
  double most = 0;
  for (const auto& [block, counts, balance_loss] : routed_blocks) {
    const int64_t all = std::max<int64_t>(std::reduce(counts.begin(), counts.end()), 1);
    most =
        std::max(most, static_cast<double>(std::ranges::max(counts) * std::ssize(counts)) / static_cast<double>(all));
  }
  return most;
}

nlohmann::ordered_json Metrics::to_json() const {
  nlohmann::ordered_json line = {{"step", step},
                                 {"loss", loss},
                                 {"grad_norm", grad_norm},
                                 {"lr", lr},
                                 {"tokens", tokens},
                                 {"trained_tokens", trained_tokens},
                                 {"tokens_per_second", tokens_per_second},
                                 {"peak_memory_mb", peak_memory_mb}};
  if (!has_targets()) line["loss"] = nullptr;
  if (mfu) line["mfu"] = *mfu;
  if (!skipped.empty()) line["skipped"] = skipped;
  add_validation(line, validation);
  if (!routed_blocks.empty()) add_routing(line, *this);
  return line;
}

void add_validation(nlohmann::ordered_json& line, const ValidationLosses& losses) {
  for (const auto& [name, loss] : losses) {
    const std::string ending = name.empty() ? "" : "/" + name;
    line[kValidationLoss + ending] = loss;
    line["validation_perplexity" + ending] = std::exp(loss);
  }
}

bool has_validation(const nlohmann::ordered_json& line) {
  for (const auto& item : line.items()) {
    if (item.key().starts_with(kValidationLoss)) return true;
  }
  return false;
}

}  // namespace braid::train
