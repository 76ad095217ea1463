#include "job/check.h"

#include <braid/comm/gpus.h>
#include <braid/comm/init.h>
#include <braid/error.h>

#include "config/settings.h"

#include <fmt/ranges.h>

#include <numeric>

namespace braid::train {

namespace {

/// resolved.toml writes every default out, so a key counts as set only if it has another value.
void check_training_keys(const Config& config) {
  Config usual;
  apply_with_defaults({}, usual);
  if (!config.uses_muon() && config.optimizer.momentum != usual.optimizer.momentum)
    throw UsageError("optimizer.momentum is Muon's; set optimizer.name to muon, or use optimizer.beta1 for AdamW");
  if (config.uses_muon() && config.optimizer.offload)
    throw UsageError("optimizer.offload is for AdamW, and Muon keeps its state on the GPU; remove one of the two");
  const double spike_factor = config.training.spike_factor;
  if (!config.training.skip_bad_steps && spike_factor != usual.training.spike_factor)
    throw UsageError("training.spike_factor has no effect by itself; set training.skip_bad_steps to true");
  if (spike_factor > 0 && spike_factor <= 1)
    throw UsageError("training.spike_factor = {} would skip most steps; set it above 1, or to 0 for none",
                     spike_factor);
}

}  // namespace

bool uses_gpus(const Config& config) {
  if (config.job.device == "cpu" && config.parallel.backend == "nccl") {
    throw UsageError("parallel.backend = nccl is for GPUs, but job.device is cpu; set it to auto, shm or gloo");
  }
  if (config.job.device != "cuda" && config.parallel.backend != "nccl") {
    return config.job.device == "auto" && cuda_available();
  }
  if (!cuda_available()) {
    const bool by_device = config.job.device == "cuda";
    throw UsageError("{} needs a GPU, but {}; set it to {}",
                     by_device ? "job.device = cuda" : "parallel.backend = nccl", why_no_gpu(),
                     by_device ? "cpu" : "auto");
  }
  return true;
}

void check_settings(const Config& config) {
  uses_gpus(config);
  for (const char* key : {"plan.memory", "plan.hardware"}) {
    if (config.overridden.contains(key) && !config.given.contains("parallel.auto")) {
      throw UsageError("{} is for planning; add --parallel.auto N, or remove it", key);
    }
  }
  if (config.given.contains("training.steps") && config.given.contains("training.epochs")) {
    throw UsageError("training.steps and training.epochs are both set; remove one of them");
  }
  check_training_keys(config);
  if (!config.parallel.schedule_file.empty() && config.parallel.schedule != "1F1B") {
    throw UsageError("parallel.schedule and parallel.schedule_file are both set; remove one of them");
  }
}

void check_degrees(const Config& config, const Model& model) {
  const auto& keys = config.parallel;
  if (keys.cp > config.training.seq_len) {
    throw UsageError(
        "parallel.cp = {} divides each sequence among {} ranks, but training.seq_len is {}; lower parallel.cp to at "
        "most that",
        keys.cp, keys.cp, config.training.seq_len);
  }
  if (keys.ep == 1) return;
  if (!model.decoder.experts) {
    throw UsageError("parallel.ep = {} divides routed experts, but this {} has none; remove parallel.ep", keys.ep,
                     model.decoder.family.name);
  }
  const int64_t experts = model.decoder.experts->routing.experts;
  if (keys.ep > experts) {
    throw UsageError(
        "parallel.ep = {} needs an expert for each rank, but a block has {}; lower parallel.ep to at most that",
        keys.ep, experts);
  }
  // The planner chooses the other degrees.
  if (keys.auto_ranks > 0 || keys.shard_ranks() % keys.ep == 0) return;
  std::vector<int64_t> possible;
  for (int64_t ep = 1; ep <= experts; ++ep) {
    if (keys.shard_ranks() % ep == 0) possible.push_back(ep);
  }
  const int64_t step = keys.ep / std::gcd(keys.ep, keys.cp);
  throw UsageError(
      "parallel.ep = {} adds no ranks, and must divide parallel.dp_shard x parallel.cp = {} x {} = {}; set "
      "parallel.dp_shard to a multiple of {}, or parallel.ep to {}",
      keys.ep, keys.dp_shard, keys.cp, keys.shard_ranks(), step, fmt::join(possible, " or "));
}

}  // namespace braid::train
