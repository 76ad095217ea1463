#include "plan/choices.h"

#include "job/layout.h"

#include <algorithm>

namespace braid::train {
namespace {

/// The degrees that an axis may have, if it divides `ranks`. A free axis has at most `most` ranks.
std::vector<int64_t> degrees_of(const Config& config, const char* key, int64_t own, int64_t ranks, int64_t most) {
  std::vector<int64_t> all;
  for (int64_t degree = 1; degree <= std::min(ranks, kLargestDegree); ++degree) {
    if (ranks % degree == 0 && (is_fixed(config, key) ? degree == own : degree <= most)) all.push_back(degree);
  }
  return all;
}

std::vector<Degrees> all_degrees(const Model& model, const Config& config, const Machine& machine) {
  const auto& keys = config.parallel;
  const int64_t ranks = keys.auto_ranks;
  const int64_t experts = model.decoder.experts ? model.decoder.experts->routing.experts : 1;
  const int64_t most_tp = std::min(model.decoder.heads, machine.ranks_per_host);
  // Each context-parallel rank has two chunks of the sequence.
  const int64_t most_cp = std::max<int64_t>(config.training.seq_len / 2, 1);
  std::vector<Degrees> all;
  for (const int64_t pp : degrees_of(config, "parallel.pp", keys.pp, ranks, model.decoder.layers + 2)) {
    for (const int64_t tp : degrees_of(config, "parallel.tp", keys.tp, ranks / pp, most_tp)) {
      for (const int64_t cp : degrees_of(config, "parallel.cp", keys.cp, ranks / pp / tp, most_cp)) {
        const int64_t rest = ranks / pp / tp / cp;
        for (const int64_t shard : degrees_of(config, "parallel.dp_shard", keys.dp_shard, rest, rest)) {
          const int64_t replicate = rest / shard;
          if (replicate > kLargestDegree ||
              (is_fixed(config, "parallel.dp_replicate") && replicate != keys.dp_replicate))
            continue;
          for (const int64_t ep : degrees_of(config, "parallel.ep", keys.ep, shard * cp, experts)) {
            if (ep <= experts) all.push_back({pp, replicate, shard, cp, tp, ep});
          }
        }
      }
    }
  }
  return all;
}

void add_choices(const Config& config, Choice choice, std::vector<Choice>& all) {
  std::vector<int64_t> sizes;
  for (int64_t size = 1; size < choice.samples(config); size *= 2) sizes.push_back(size);
  sizes.push_back(choice.samples(config));
  const auto own_mode = std::ranges::find(kRecomputeModes, config.training.recompute) - kRecomputeModes.begin();
  const Sharding own = chosen_sharding(config, choice);
  const std::vector<int> modes = values_of(config, "training.recompute", static_cast<int>(own_mode), {0, 1, 2});
  const std::vector<bool> resharding =
      values_of(config, "parallel.reshard_after_forward", own.reshard_after_forward,
                choice.shard_ranks() > 1 ? std::vector{false, true} : std::vector{false});
  const bool keeps_accumulation = is_fixed(config, "parallel.accumulation");
  for (const int64_t size : values_of(config, "training.microbatch", chosen_microbatch(config), sizes)) {
    for (const int mode : modes) {
      for (const bool reshards : resharding) {
        choice.microbatch = std::min(size, choice.samples(config));
        choice.recompute = mode;
        choice.reshards = reshards;
        choice.scatters = keeps_accumulation ? own.accumulation != Accumulation::Unsharded : reshards;
        all.push_back(choice);
      }
    }
  }
}

}  // namespace

bool is_fixed(const Config& config, const std::string& key) {
  constexpr std::array kOfAReproducibleRun = {"parallel.tp", "parallel.cp", "parallel.ep", "training.microbatch"};
  return config.overridden.contains(key) ||
         (config.training.reproducible && std::ranges::count(kOfAReproducibleRun, key) > 0);
}

std::vector<Choice> all_choices(const Model& model, const Config& config, const Machine& machine) {
  std::vector<Choice> all;
  for (const Degrees& degrees : all_degrees(model, config, machine)) add_choices(config, {degrees}, all);
  return all;
}

}  // namespace braid::train
