#include <braid/base/network.h>
#include <braid/checkpoint/checkpoint.h>
#include <braid/train/commands.h>
#include <braid/train/join.h>
#include <braid/train/reporter.h>
#include <braid/train/stop_signal.h>
#include <braid/train/trainer.h>

#include <malloc.h>
#include <sys/sysinfo.h>

namespace braid::train {
namespace {

/// A float32 weight, its gradient and two moments are the least that a parameter takes.
void check_memory(const Job& job) {
  constexpr double kGigabyte = 1e9;
  const double needed = 16 * job.model.parameter_count * static_cast<double>(job.config.parallel.dp_replicate);
  struct sysinfo host{};
  if (sysinfo(&host) != 0) return;
  const double present = static_cast<double>(host.totalram + host.totalswap) * host.mem_unit;
  if (needed <= present) return;
  throw UsageError("the weights, gradients and optimiser state take {:.1f} GB, but this host has {:.1f} GB; {}",
                   needed / kGigabyte, present / kGigabyte,
                   job.config.parallel.dp_replicate > 1 ? "use parallel.dp_shard in place of parallel.dp_replicate"
                                                        : "choose a smaller model");
}

/// Otherwise glibc hands each microbatch's activations back to the kernel, and the next faults them in again.
void keep_freed_memory() {
#ifdef __GLIBC__
  constexpr int kLargestThatGlibcPools = 32 << 20;
  mallopt(M_MMAP_THRESHOLD, kLargestThatGlibcPools);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
}

/// Whether something that comes every `interval` steps, and after the last, comes after `step`.
bool is_due(int64_t step, int64_t interval, const Config& config) {
  return interval > 0 && (step % interval == 0 || step == config.training.steps);
}

/// Holds the folder if there is one, so that a job that is refused makes none.
std::optional<RunFolder> hold_if_there(const Config& config) {
  std::error_code absent;
  return exists(config.job.output, absent) ? std::optional<RunFolder>(config.job.output) : std::nullopt;
}

}  // namespace

void check_local_job(const Config& config) {
  // About a second's reading. Tokens beyond it are checked when a step takes them.
  constexpr int64_t kTokensToCheck = int64_t{1} << 28;
  const Job job(config);
  if (!uses_gpus(config)) check_memory(job);
  job.corpus.training.tokens().check(kTokensToCheck);
  if (!config.validation.path.empty()) job.corpus.validation->tokens().check(kTokensToCheck);
}

void check_local_run(const Config& config) {
  const std::optional<RunFolder> held = hold_if_there(config);
  check_local_job(config);
  if (!held) RunFolder{config.job.output};
}

void train(const Config& config) {
  constexpr int64_t kUsualValidationInterval = 100;
  keep_freed_memory();
  const Group world = join_job(config);
  const Job job(config);
  check_same_inputs(job, world);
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
  if (folder) reporter.emplace(std::move(*folder), job, trainer, resumed, std::move(hosts));

  const int64_t validation_interval =
      config.validation.interval > 0 ? config.validation.interval : kUsualValidationInterval;
  // A run that has checkpoints never ends beyond them.
  const int64_t save_interval =
      config.checkpoint.interval == 0 && resumed ? config.training.steps : config.checkpoint.interval;
  bool stopping = false;
  while (!stopping && trainer.steps() < config.training.steps) {
    Metrics metrics = trainer.step();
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
