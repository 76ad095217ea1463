#include <braid/comm/init.h>
#include <braid/train/progress.h>
#include <braid/train/run_folder.h>
#include <braid/train/train.h>
#include <braid/train/trainer.h>

#include <sys/sysinfo.h>

#include <cstdio>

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

InitOptions init_options(const Config& config) {
  InitOptions options{.timeout = std::chrono::duration<double>(config.parallel.timeout),
                      .threads = static_cast<int>(config.parallel.threads)};
  if (config.parallel.backend == "shm") options.backend = Backend::Shm;
  if (config.parallel.backend == "gloo") options.backend = Backend::Gloo;
  return options;
}

}  // namespace

void check_local_job(const Config& config) {
  // About a second's reading. Tokens beyond it are checked when a step takes them.
  constexpr int64_t kTokensToCheck = int64_t{1} << 28;
  const Job job(config);
  check_memory(job);
  job.samples.tokens().check(kTokensToCheck);
  if (job.model.weights) job.model.weights();
  const RunFolder available(config.job.output);
}

void train(const Config& config) {
  const Job job(config);
  const Group world = init(init_options(config));
  Trainer trainer(job, world);
  if (world.rank() != 0) {
    for (int64_t step = 0; step < config.training.steps; ++step) trainer.step();
    return;
  }

  RunFolder folder(config.job.output);
  const auto earlier = folder.begin(config);
  fmt::print("{}", summary(job));
  if (earlier)
    fmt::print("        Starting from step 1. The run that was there is now in {}/\n", earlier->filename().string());
  std::fflush(stdout);
  Progress progress(config.training.steps);
  for (int64_t step = 0; step < config.training.steps; ++step) {
    const Metrics metrics = trainer.step();
    folder.record(metrics);
    progress.show(metrics);
  }
}

}  // namespace braid::train
