#include "plan/fit.h"

#include "hub/adapters.h"
#include "job/check.h"
#include "plan/search.h"
#include "support/console.h"
#include "support/memory.h"
#include "support/network.h"

#include <ATen/ceil_div.h>

#include <sys/sysinfo.h>

namespace braid::train {
namespace {

Estimate estimate_memory(const Job& job) {
  const Config& config = job.config;
  Choice choice{job.layout.degrees};
  choice.microbatch = job.layout.microbatch;
  choice.recompute = config.training.recompute == "none" ? 0 : config.training.recompute == "full" ? 2 : 1;
  choice.reshards = job.layout.sharding.reshard_after_forward;
  choice.scatters = job.layout.sharding.accumulation != Accumulation::Unsharded;
  const Machine machine;  // Its speed has no bearing on the memory.
  const auto stages = cut_into_stages(job.model, finest_layers(job.model, job.model.layers()), job.layout.split_points);
  return Estimator(job.model, config, machine, choice).simulate(stages, job.layout.schedule);
}

/// The tokens of a rank beyond which a larger microbatch would only take more memory.
int64_t useful_tokens(const Job& job) {
  // A GPU needs a product with about this many results to run at full speed, and to hide the time of a launch.
  constexpr int64_t kResults = 1 << 24;
  constexpr int64_t kLeastTokens = 8192;
  // FSDP's traffic for each microbatch is that of the weights, whatever the number of tokens.
  constexpr int64_t kTokensThatHideFsdp = 65536;
  // With fewer rows, an expert's products wait for its weights.
  constexpr int64_t kRowsOfAnExpert = 1024;
  const Degrees& degrees = job.layout.degrees;
  const auto& [reshards, accumulation] = job.layout.sharding;
  const bool has_traffic = degrees.shard_ranks() > 1 && (reshards || accumulation != Accumulation::Unsharded);
  const auto& experts = job.model.decoder.experts;
  const int64_t for_experts =
      experts ? kRowsOfAnExpert * experts->routing.experts / (experts->routing.active * degrees.ep) : 0;
  return std::max({has_traffic ? kTokensThatHideFsdp : kLeastTokens, kResults / job.model.decoder.dim, for_experts});
}

/// The bytes that this rank's host must hold for all of its ranks.
double needed_on_host(const Job& job, const Group& world) {
  const std::string host = detail::host_name();
  const auto ranks = static_cast<double>(std::ranges::count(world.all_gather_text(host), host));
  if (!job.config.on_gpus()) {
    const Estimate estimate = estimate_memory(job);
    return std::max(estimate.memory, ranks * estimate.mean_memory);
  }
  // The host holds offloaded moments, and the weights and moments that a save in the background has copied.
  const double moments = job.config.optimizer.offload ? 8 * static_cast<double>(job.layout.degrees.replicas()) : 0;
  return (moments + (job.config.checkpoint.async ? 12 : 0)) * trained_parameter_count(job.model, job.config) * ranks /
         world.size();
}

}  // namespace

double estimate_tensor_bytes(const Job& job) { return estimate_memory(job).memory; }

void fit_microbatch(Job& job) {
  Config& config = job.config;
  if (!config.on_gpus() || config.training.microbatch > 0) return;
  const int64_t seq_len = at::ceil_div(config.training.seq_len, job.layout.degrees.cp);
  for (int64_t samples = std::max<int64_t>(useful_tokens(job) / seq_len, 1); samples > 0;
       samples = std::min(samples, job.layout.microbatch) * 3 / 4) {
    config.gpus.microbatch_tokens = samples * seq_len;
    job.layout = plan_layout(config, job.model);
    if (kGpuOverhead + estimate_tensor_bytes(job) <= kUsableShareOfAGpu * config.gpus.memory) return;
  }
}

void check_memory(const Job& job) {
  const Config& config = job.config;
  // A float32 weight, its gradient and two moments are the least that a trained parameter takes.
  const bool on_cpu = !uses_gpus(config);
  const double bytes = on_cpu ? 16 : config.optimizer.offload ? 8 : 0;
  const double frozen_bytes = config.lora.rank == 0 || !on_cpu ? 0 : config.dtype() == "float32" ? 4 : 2;
  const double least =
      ((bytes * trained_parameter_count(job.model, config)) + (frozen_bytes * job.model.parameter_count)) *
      static_cast<double>(job.layout.degrees.replicas());
  struct sysinfo host{};
  const double present =
      sysinfo(&host) == 0 ? static_cast<double>(host.totalram + host.totalswap) * host.mem_unit : INFINITY;
  if (least > present) {
    throw UsageError("{} {}, but this host has {}; {}",
                     on_cpu ? "the weights, gradients and optimiser state take" : "the offloaded optimiser state takes",
                     describe_bytes(least), describe_bytes(present),
                     job.layout.degrees.replicas() > 1 ? "use parallel.dp_shard in place of parallel.dp_replicate"
                                                       : "choose a smaller model");
  }
}

void warn_if_short_of_memory(const Job& job, const Group& world) {
  const double needed = needed_on_host(job, world);
  const double available = detail::available_bytes();
  const std::string own = fmt::format("about {} of memory on rank {}'s host, but only {} is available",
                                      describe_bytes(needed), world.rank(), describe_bytes(available));
  const auto shortages = world.all_gather_text(needed > available ? own : "");
  if (world.rank() != 0) return;
  if (const auto first = std::ranges::find_if_not(shortages, [](const std::string& text) { return text.empty(); });
      first != shortages.end())
    detail::notice("warning: the job will need {}; `braid plan` finds a layout that fits", *first);

  const double on_gpu = job.config.on_gpus() ? kGpuOverhead + estimate_tensor_bytes(job) : 0;
  if (on_gpu <= job.config.gpus.memory) return;
  detail::notice(
      "warning: a rank will need about {} of its GPU's memory, but only {} is free; training.recompute and "
      "optimizer.offload save memory, and `braid plan` finds a layout that fits",
      describe_bytes(on_gpu), describe_bytes(job.config.gpus.memory));
}

}  // namespace braid::train
