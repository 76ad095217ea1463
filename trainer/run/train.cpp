#include <braid/ops/allocator.h>

#include "job/branch.h"
#include "job/gpus.h"
#include "job/hub_inputs.h"
#include "job/join.h"
#include "job/resume.h"
#include "job/run_outputs.h"
#include "plan/fit.h"
#include "plan/plan.h"
#include "run/commands.h"
#include "run/loop.h"

namespace braid::train {
namespace {

/// Opens the job that resumes the folder's checkpoint of `step`, or else its newest, if there is one.
Job open_run(const Config& config, RunCache& cache, std::optional<int64_t> step = {}) {
  check_output_is_meant(config);
  check_output_is_no_input(config);
  check_no_foreign_files(config.job.output);
  return Job::open(config, cache, find_run_to_continue(config, cache, step));
}

}  // namespace

void check_local_run(const Config& config) {
  const RunFolder folder(config.job.output);
  RunCache cache(folder);
  check_memory(open_run(without_planned_layout(with_hub_inputs(config, Purpose::Resume)), cache));
  cache.commit();
}

void train(const Config& settings) {
  ops::use_caching_allocator();
  const Group world = join_job(settings);
  Config config = with_planned_layout(with_hub_inputs(with_gpus(settings, world), Purpose::Resume, world), world);
  std::optional<RunFolder> folder;
  std::optional<RunCache> cache;
  if (world.rank() == 0) {
    folder.emplace(config.job.output);
    cache.emplace(*folder);
  }
  check_shared_output(config, world);
  const auto open = [&](std::optional<int64_t> step) {
    return open_on_all_ranks(config, world, cache, [&](RunCache& own) { return open_run(config, own, step); });
  };
  Job job = open(std::nullopt);
  fit_microbatch(job);
  warn_if_short_of_memory(job, world);

  Trainer trainer(job, world);
  Checkpoints checkpoints(config.job.output / kCheckpointsFolder, world,
                          {job.config.checkpoint.keep, config.checkpoint.async});
  if (const std::optional<int64_t> loaded = checkpoints.resume(trainer.state())) {
    // The newest checkpoint has turned out to be damaged, so the job must be the run that saved this one.
    if (!job.resumption || job.resumption->step != *loaded) {
      // The trainer is built for the dtype and the microbatch that the first opening chose.
      config.training = job.config.training;
      config.given = job.config.given;
      config.gpus = job.config.gpus;
      job = open(loaded);
    }
    trainer.seek(job.resumption->cursor);
  } else {
    trainer.start();
  }
  if (cache) cache->prune(job.corpus.token_files());
  run_steps(job, trainer, std::move(checkpoints), folder, world);
}

}  // namespace braid::train
