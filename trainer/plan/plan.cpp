#include "plan/plan.h"

#include <braid/comm/control.h>
#include <braid/comm/gpus.h>
#include <braid/ops/allocator.h>

#include "job/gpus.h"
#include "job/hub_inputs.h"
#include "job/join.h"
#include "job/read_config.h"
#include "job/saved_run.h"
#include "plan/command.h"
#include "plan/search.h"
#include "support/console.h"
#include "support/cores.h"

#include <fmt/ranges.h>

namespace braid::train {
namespace {

/// Also gives `config` the dtype and the defaults that the job would have on that machine.
Machine machine_for(const Model& model, Config& config, const Group& world) {
  config.training.dtype = text_from_rank_zero(world, [&] {
    RunCache reader(config.job.output, "");
    const auto saved = config.training.dtype == "auto" ? SavedRun::find(config, reader) : std::nullopt;
    return saved ? saved->config.dtype() : config.training.dtype;
  });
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
  detail::say("model   {}\nbatch   {} x {} tokens; {}{}\nranks   {} on {}, each with at most {}\n\nPredictions:\n",
              model.description, config.training.global_batch, config.training.seq_len, config.dtype(),
              config.on_gpus() && config.optimizer.offload ? "; the optimiser runs on the host" : "", ranks,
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

void plan(const Config& settings, bool as_json) {
  check_plan(settings);
  ops::use_caching_allocator();
  const bool measures = settings.plan.hardware.empty();
  const Group world = measures ? join_job(settings) : Group();
  Config config = measures ? with_gpus(settings, world) : settings;
  const Model model = make_model(with_hub_inputs(config, Purpose::Plan, world));
  const Machine machine = machine_for(model, config, world);
  if (world.rank() != 0) return;
  for (const auto* notices : {&std::as_const(config).notices, &model.notices})
    std::ranges::for_each(*notices, detail::write_notice);
  if (config.uses_muon()) detail::notice("the predictions are for AdamW; Muon takes more time, and less memory");
  const std::vector<Proposal> proposals = search_layouts(model, config, machine, config.plan.count);
  as_json ? print_as_json(config, proposals) : print_as_table(model, config, machine, proposals);
}

Config with_planned_layout(const Config& config, const Group& world) {
  if (config.parallel.auto_ranks == 0) return config;
  if (config.parallel.auto_ranks != world.size()) {
    throw UsageError("parallel.auto is {}, but {} ranks were started", config.parallel.auto_ranks, world.size());
  }
  Config planned = config;
  const Model model = make_model(config);
  const Machine machine = machine_for(model, planned, world);
  ops::release_cached_memory();
  const std::string flags = text_from_rank_zero(world, [&] {
    const Proposal best = search_layouts(model, planned, machine, 1).front();
    detail::say("plan    {}; predicted {:.0f} tokens/s, and {} a rank\n",
                best.flags.empty() ? "the job's own keys" : fmt::to_string(fmt::join(best.flags, " ")),
                tokens_per_second(config, best.estimate), describe_bytes(best.estimate.memory));
    return nlohmann::json(best.flags).dump();
  });
  auto options = nlohmann::json::parse(flags).get<std::vector<std::string>>();
  options.emplace_back("--parallel.auto=0");
  Config result = with_options(config, options);
  result.notices = config.notices;
  result.training.dtype = config.training.dtype;
  return result;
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

}  // namespace braid::train
