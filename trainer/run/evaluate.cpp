#include <braid/checkpoint/checkpoint.h>
#include <braid/comm/control.h>
#include <braid/ops/allocator.h>

#include "job/branch.h"
#include "job/gpus.h"
#include "job/hub_inputs.h"
#include "job/join.h"
#include "job/resume.h"
#include "plan/fit.h"
#include "plan/plan.h"
#include "run/commands.h"
#include "run/progress.h"
#include "run/trainer.h"
#include "support/console.h"

namespace braid::train {
namespace {

/// A checkpoint, the folder of a run's checkpoints, or else nothing for the weights of model.path.
Config::Path source_of_weights(const Config& config) {
  if (config.validation.fraction == 0 && config.validation_paths().empty())
    throw UsageError("the job has nothing to validate on; set validation.path, validation.sets or validation.fraction");
  if (config.validation.fraction > 0 && config.data.path.empty())
    throw UsageError("validation.fraction is a part of the training data; set data.path to that, or remove the key");
  if (!config.evaluate.checkpoint.empty()) {
    if (config.overridden.contains("model.path"))
      throw UsageError("--checkpoint and --model.path both name the weights to evaluate; remove one of them");
    check_is_checkpoint("evaluate.checkpoint", config.evaluate.checkpoint);
    return config.evaluate.checkpoint;
  }
  Config::Path root = config.job.output / kCheckpointsFolder;
  if (!Checkpoints::steps(root).empty() && !config.overridden.contains("model.path")) return root;
  const bool names_a_run = config.overridden.contains("job.output") && !config.overridden.contains("model.path");
  if (!config.model.path.empty() && !names_a_run) return {};
  throw UsageError("job.output '{}' has no checkpoint to evaluate; pass --checkpoint FOLDER, or --model.path MODEL",
                   config.job.output.string());
}

/// Collective. Rank 0 chooses the checkpoint once, since a job that is running may save another at any time.
Config::Path checkpoint_to_evaluate(const Config& config, const Group& world) {
  Config::Path chosen;
  without_timeout(world, [&] {
    if (world.rank() != 0) return;
    chosen = source_of_weights(config);
    if (!chosen.empty() && !is_checkpoint(chosen)) chosen = open_model(chosen).folder;
  });
  return broadcast_text(world, chosen.string());
}

/// The job that starts from the weights to evaluate, whatever model its file describes, and trains nothing.
Config with_weights(Config config, const Config::Path& checkpoint) {
  if (!checkpoint.empty()) config.model = {.path = checkpoint};
  std::erase_if(config.given, [&](const std::string& key) {
    return key.starts_with("lora.") || (!checkpoint.empty() && key.starts_with("model."));
  });
  config.lora = {};
  config.job.branch_from.clear();
  config.job.allow_changes = false;
  return config;
}

Job open_for_evaluating(Config config, const Config::Path& checkpoint, BorrowedCache& borrowed, const Group& world) {
  // Without training data, the first set stands in for it.
  const bool has_data = !config.data.path.empty();
  config.data_stands_in = !has_data;
  if (!has_data) config.data.path = config.validation_paths().begin()->second;
  run_on_rank_zero(world, [&] { borrowed.borrow_for_reading(config.job.output); });
  Job job = open_on_all_ranks(config, world, borrowed.cache, [&](RunCache& cache) {
    if (checkpoint.empty()) return Job::open(config, cache);
    const SavedRun run = SavedRun::read(checkpoint, config, cache);
    config.training.dtype = chosen_dtype(config, run);
    if (!has_data && config.data.packing.empty())
      config.data.packing = run.data.packed ? "records" : run.config.data.packing;
    if (config.validation.fraction > 0 && config.validation.fraction != run.data.fraction) {
      throw UsageError(
          "validation.fraction is {}, but the run has held out {}, and has trained on the rest; set it to that",
          config.validation.fraction, run.data.fraction);
    }
    return Job::open(config, cache, std::nullopt, run);
  });
  std::erase_if(job.corpus.notices, [&](const DataNotice& notice) {
    return notice.topic == DataNotice::Topic::Training || (!has_data && notice.topic == DataNotice::Topic::Overlap);
  });
  return job;
}

void print_as_json(const Config::Path& weights, const ValidationLosses& losses) {
  nlohmann::ordered_json line = {{"weights", weights.string()}};
  add_validation(line, losses);
  detail::say("{}\n", line.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

}  // namespace

void check_local_evaluation(const Config& config) { source_of_weights(config); }

void evaluate(const Config& config, bool as_json) {
  ops::use_caching_allocator();
  const Group world = join_job(config);
  const Config::Path checkpoint = checkpoint_to_evaluate(config, world);
  const Config inputs = with_planned_layout(
      with_hub_inputs(with_gpus(with_weights(config, checkpoint), world), Purpose::Start, world), world);
  BorrowedCache borrowed;
  Job job = open_for_evaluating(with_weights(inputs, checkpoint), checkpoint, borrowed, world);
  fit_microbatch(job);
  Trainer trainer(job, world);
  trainer.initialize();

  const Config::Path& weights = job.model.folder;
  if (world.rank() == 0) print_summary(job, as_json ? "" : summary_of_evaluation(job, weights));
  Interruptions interruptions(world);
  const ValidationLosses losses = trainer.validate(interruptions);
  interruptions.rethrow();
  if (world.rank() == 0) as_json ? print_as_json(weights, losses) : print_validation(losses);
  world.barrier().wait();
}

}  // namespace braid::train
