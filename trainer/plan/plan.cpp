#include "plan/plan.h"

#include <braid/comm/control.h>
#include <braid/comm/gpus.h>
#include <braid/ops/allocator.h>

#include "job/check.h"
#include "job/hub_inputs.h"
#include "job/join.h"
#include "job/read_config.h"
#include "plan/command.h"
#include "plan/search.h"
#include "support/console.h"
#include "support/cores.h"
#include "support/memory.h"
#include "support/network.h"

#include <fmt/ranges.h>

#include <sys/sysinfo.h>

namespace braid::train {
namespace {

Machine machine_for(const Model& model, const Config& config, const Group& world) {
  Machine machine = config.plan.hardware.empty() ? measure_machine(model, config, world)
                                                 : read_hardware(config.plan.hardware, config);
  if (!config.plan.memory.empty()) machine.memory = parse_bytes("plan.memory", config.plan.memory);
  return machine;
}

double tokens_per_second(const Config& config, const Estimate& estimate) {
  return static_cast<double>(config.training.global_batch * config.training.seq_len) / estimate.seconds;
}

void print_as_json(const Config& config, const std::vector<Proposal>& proposals) {
  nlohmann::ordered_json all;
  for (const auto& [estimate, flags] : proposals) {
    all.push_back({{"tokens_per_second", tokens_per_second(config, estimate)},
                   {"bubble", estimate.bubble},
                   {"peak_memory_mb", estimate.memory / (1 << 20)},
                   {"flags", flags}});
  }
  detail::say("{}\n", all.dump(2));
}

void print_as_table(const Model& model, const Config& config, const Machine& machine,
                    const std::vector<Proposal>& proposals) {
  const int64_t ranks = config.parallel.auto_ranks;
  detail::say("model   {}\nbatch   {} x {} tokens; {}\nranks   {} on {}, each with at most {}\n\nPredictions:\n",
              model.description, config.training.global_batch, config.training.seq_len, config.training.dtype, ranks,
              machine.name, describe_bytes(machine.memory));
  detail::say("    tokens/s    a rank  step, s  bubble  memory, a rank  flags\n");
  for (const auto& [estimate, flags] : proposals) {
    const double speed = tokens_per_second(config, estimate);
    detail::say("{:12.0f}  {:8.1f}  {:7.3f}  {:5.1f}%  {:>14}  {}\n", speed, speed / static_cast<double>(ranks),
                estimate.seconds, 100 * estimate.bubble, describe_bytes(estimate.memory), fmt::join(flags, " "));
  }
}

}  // namespace

void check_plan(const Config& config) {
  if (config.parallel.auto_ranks == 0) throw UsageError("a plan needs the number of ranks; add --ranks N");
  if (!config.plan.memory.empty()) parse_bytes("plan.memory", config.plan.memory);
  make_model(with_hub_inputs(config, Purpose::Plan));
}

int64_t ranks_to_plan_with(const Config& config) {
  if (!config.plan.hardware.empty()) return 1;
  const int64_t gpus = config.job.device == "cpu" ? 0 : gpu_count_before_fork();
  return std::min<int64_t>(config.parallel.auto_ranks, gpus > 0 ? gpus : detail::usable_cores());
}

void plan(const Config& config, bool as_json) {
  check_plan(config);
  ops::use_caching_allocator();
  const Group world = config.plan.hardware.empty() ? join_job(config) : Group();
  const Model model = make_model(with_hub_inputs(config, Purpose::Plan, world));
  const Machine machine = machine_for(model, config, world);
  if (world.rank() != 0) return;
  for (const auto* notices : {&config.notices, &model.notices}) std::ranges::for_each(*notices, detail::write_notice);
  const std::vector<Proposal> proposals = search_layouts(model, config, machine, config.plan.count);
  as_json ? print_as_json(config, proposals) : print_as_table(model, config, machine, proposals);
}

Config with_planned_layout(const Config& config, const Group& world) {
  if (config.parallel.auto_ranks == 0) return config;
  if (config.parallel.auto_ranks != world.size()) {
    throw UsageError("parallel.auto is {}, but {} ranks were started", config.parallel.auto_ranks, world.size());
  }
  const Model model = make_model(config);
  const Machine machine = machine_for(model, config, world);
  ops::release_cached_memory();
  const std::string flags = text_from_rank_zero(world, [&] {
    const Proposal best = search_layouts(model, config, machine, 1).front();
    detail::say("plan    {}; predicted {:.0f} tokens/s, and {} a rank\n", fmt::join(best.flags, " "),
                tokens_per_second(config, best.estimate), describe_bytes(best.estimate.memory));
    return nlohmann::json(best.flags).dump();
  });
  auto options = nlohmann::json::parse(flags).get<std::vector<std::string>>();
  options.emplace_back("--parallel.auto=0");
  return with_options(config, options);
}

Config without_planned_layout(Config config) {
  auto& parallel = config.parallel;
  if (parallel.auto_ranks == 0) return config;
  static_cast<Degrees&>(parallel) = {};
  parallel.schedule = "1F1B";
  parallel.schedule_file.clear();
  parallel.split_points.clear();
  parallel.stages_per_rank = 0;
  return config;
}

void check_memory(const Job& job) {
  const Config& config = job.config;
  if (uses_gpus(config)) return;
  // A float32 weight, its gradient and two moments are the least that a parameter takes.
  const double least = 16 * job.model.parameter_count * static_cast<double>(job.layout.degrees.replicas());
  struct sysinfo host{};
  const double present =
      sysinfo(&host) == 0 ? static_cast<double>(host.totalram + host.totalswap) * host.mem_unit : INFINITY;
  if (least > present) {
    throw UsageError("the weights, gradients and optimiser state take {}, but this host has {}; {}",
                     describe_bytes(least), describe_bytes(present),
                     job.layout.degrees.replicas() > 1 ? "use parallel.dp_shard in place of parallel.dp_replicate"
                                                       : "choose a smaller model");
  }
}

void warn_if_short_of_memory(const Job& job, const Group& world) {
  const Config& config = job.config;
  Choice choice{job.layout.degrees};
  choice.microbatch = job.layout.microbatch;
  choice.recompute = config.training.recompute == "none" ? 0 : config.training.recompute == "full" ? 2 : 1;
  choice.reshards = job.layout.sharding.reshard_after_forward;
  choice.scatters = job.layout.sharding.accumulation != Accumulation::Unsharded;
  const bool gpus = world.device().is_cuda();
  const Machine machine{.gpus = gpus, .overhead = gpus ? kCudaOverhead : 0};
  const auto stages = cut_into_stages(job.model, finest_layers(job.model, job.model.layers()), job.layout.split_points);
  const Estimate estimate = Estimator(job.model, config, machine, choice).simulate(stages, job.layout.schedule);

  const std::string place = gpus ? gpu_uuid(world.device()) : detail::host_name();
  const auto sharing = static_cast<double>(std::ranges::count(world.all_gather_text(place), place));
  const double needed = std::max(estimate.memory, sharing * estimate.mean_memory);
  const double available = gpus ? gpu_memory(world.device()) : detail::available_bytes();
  const std::string own =
      fmt::format("about {} of memory on rank {}'s {}, but only {} is available", describe_bytes(needed), world.rank(),
                  gpus ? "GPU" : "host", describe_bytes(available));
  const auto shortages = world.all_gather_text(needed > available ? own : "");
  const auto first = std::ranges::find_if_not(shortages, [](const std::string& text) { return text.empty(); });
  if (world.rank() == 0 && first != shortages.end()) {
    detail::notice("warning: the job will need {}; `braid plan` finds a layout that fits", *first);
  }
}

}  // namespace braid::train
