#include <braid/base/network.h>
#include <braid/checkpoint/checkpoint.h>
#include <braid/ops/allocator.h>
#include <braid/train/commands.h>
#include <braid/train/join.h>
#include <braid/train/plan/plan.h>
#include <braid/train/reporter.h>
#include <braid/train/stop_signal.h>
#include <braid/train/tracing.h>
#include <braid/train/trainer.h>
#include <braid/watch/timeline.h>

namespace braid::train {
namespace {

/// Whether something that comes every `interval` steps, and after the last, comes after `step`.
bool is_due(int64_t step, int64_t interval, const Config& config) {
  return interval > 0 && (step % interval == 0 || step == config.training.steps);
}

/// For checking a job whose layout is yet to be planned.
Config without_layout(Config config) {
  auto& parallel = config.parallel;
  parallel.pp = parallel.dp_replicate = parallel.dp_shard = parallel.tp = 1;
  parallel.schedule = "1F1B";
  parallel.schedule_file.clear();
  parallel.split_points.clear();
  parallel.stages_per_rank = 0;
  return config;
}

/// Holds the folder if there is one, so that a job that is refused makes none.
std::optional<RunFolder> hold_if_there(const Config& config) {
  std::error_code absent;
  return exists(config.job.output, absent) ? std::optional<RunFolder>(config.job.output) : std::nullopt;
}

}  // namespace

void check_local_job(const Config& config) {
  const Job job(config.parallel.auto_ranks > 0 ? without_layout(config) : config);
  if (!uses_gpus(config)) check_memory(job);
  job.corpus.training.tokens().digest();
  if (!config.validation.path.empty()) job.corpus.validation->tokens().digest();
}

void check_local_run(const Config& config) {
  const std::optional<RunFolder> held = hold_if_there(config);
  check_local_job(config);
  if (!held) RunFolder{config.job.output};
}

void train(const Config& settings) {
  constexpr int64_t kUsualValidationInterval = 100;
  ops::use_caching_allocator();
  const Group world = join_job(settings);
  const Job job(with_planned_layout(settings, world));
  const Config& config = job.config;
  check_same_inputs(job, world);
  warn_if_short_of_memory(job, world);
  std::optional<RunFolder> folder;
  if (world.rank() == 0) folder.emplace(config.job.output);
  Trainer trainer(job, world);
  const State state = trainer.state();
  std::optional<Reporter> reporter;  // It holds the folder, and so outlives a save in the background.
  Checkpoints checkpoints(config.job.output / kCheckpointsFolder, world,
                          {config.checkpoint.keep, config.checkpoint.async});
  const bool resumed = checkpoints.resume(state).has_value();
  if (!resumed) trainer.start();
  auto hosts = world.all_gather_text(detail::host_name());
  catch_stop_signals();
  if (folder) reporter.emplace(std::move(*folder), job, trainer, resumed, world, std::move(hosts));

  const int64_t validation_interval =
      config.validation.interval > 0 ? config.validation.interval : kUsualValidationInterval;
  // A run that has checkpoints never ends beyond them.
  const int64_t save_interval =
      config.checkpoint.interval == 0 && resumed ? config.training.steps : config.checkpoint.interval;
  const int64_t first_step = trainer.steps() + 1;
  bool stopping = false;
  while (!stopping && trainer.steps() < config.training.steps) {
    const bool traces = is_traced(config, trainer.steps() + 1, first_step);
    if (traces) detail::Timeline::of_this_thread().start_tracing();
    Metrics metrics = trainer.step();
    if (traces) {
      const report::Trace trace = collect_trace(job, metrics.step, world);
      if (reporter) reporter->report(trace);
    }
    stopping = metrics.stopping;
    if (job.corpus.validation && is_due(metrics.step, validation_interval, config))
      metrics.validation_loss = trainer.validate();
    const bool saves = stopping || is_due(metrics.step, save_interval, config);
    if (saves) trainer.check_state_is_finite();
    if (reporter) reporter->report(metrics, /*durably=*/saves);
    if (saves) checkpoints.save(state, metrics.step);
    // So that a save that has failed ends the job now, and not at the next.
    if (!checkpoints.busy()) checkpoints.wait();
  }
  checkpoints.wait();
  if (stopping && reporter) reporter->report_stop(trainer.steps());
}

}  // namespace braid::train
