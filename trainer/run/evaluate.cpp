#include <braid/checkpoint/checkpoint.h>
#include <braid/ops/allocator.h>

#include "job/branch.h"
#include "job/gpus.h"
#include "job/hub_inputs.h"
#include "job/join.h"
#include "plan/fit.h"
#include "plan/plan.h"
#include "run/commands.h"
#include "run/progress.h"
#include "run/trainer.h"
#include "support/console.h"

namespace braid::train {
namespace {

/// The checkpoint whose weights are validated, or else nothing for those of model.path. It is chosen once, since a job
/// that is running may save another at any time.
Config::Path checkpoint_to_evaluate(const Config& config) {
  if (!config.evaluate.checkpoint.empty()) {
    check_is_checkpoint("evaluate.checkpoint", config.evaluate.checkpoint);
    return config.evaluate.checkpoint;
  }
  const Config::Path root = config.job.output / kCheckpointsFolder;
  const std::vector<int64_t> steps = Checkpoints::steps(root);
  if (!steps.empty() && !config.overridden.contains("model.path")) return Checkpoints::folder(root, steps.front());
  if (!config.model.path.empty()) return {};
  throw UsageError("job.output '{}' has no checkpoint to evaluate; pass --checkpoint FOLDER, or --model.path MODEL",
                   config.job.output.string());
}

Job open_for_evaluating(Config config, const Config::Path& checkpoint, BorrowedCache& borrowed, const Group& world) {
  if (config.validation.fraction == 0 && config.validation_paths().empty())
    throw UsageError("the job has nothing to validate on; set validation.path, validation.sets or validation.fraction");
  // Without training data, the first set settles how all sets are tokenised and packed.
  const bool has_data = !config.data.path.empty();
  if (!has_data && !config.validation_paths().empty()) config.data.path = config.validation_paths().begin()->second;
  config.job.allow_changes = true;
  if (world.rank() == 0) borrowed.borrow(config.job.output);
  Job job = open_on_all_ranks(config, world, borrowed.cache, [&](RunCache& cache) {
    return Job::open(config, cache,
                     checkpoint.empty() ? std::nullopt : std::optional(SavedRun::read(checkpoint, config, cache)));
  });
  std::erase_if(job.corpus.notices, [&](const std::string& notice) {
    return notice.starts_with("data.path") ||
           (!has_data && notice.find("train") != std::string::npos && notice.find("seq_len") == std::string::npos);
  });
  return job;
}

void print_as_json(const Job& job, const Config::Path& weights, const ValidationLosses& losses) {
  nlohmann::ordered_json line = {{"weights", weights.string()}};
  if (job.resumption) line["step"] = job.resumption->step;
  add_validation(line, losses);
  detail::say("{}\n", line.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

}  // namespace

void check_local_evaluation(const Config& config) {
  BorrowedCache borrowed;
  open_for_evaluating(without_planned_layout(with_hub_inputs(config, Purpose::Start)), checkpoint_to_evaluate(config),
                      borrowed, Group());
}

void evaluate(const Config& config, bool as_json) {
  ops::use_caching_allocator();
  const Group world = join_job(config);
  const Config::Path checkpoint = text_from_rank_zero(world, [&] { return checkpoint_to_evaluate(config).string(); });
  const Config inputs = with_planned_layout(with_hub_inputs(with_gpus(config, world), Purpose::Start, world), world);
  BorrowedCache borrowed;
  Job job = open_for_evaluating(inputs, checkpoint, borrowed, world);
  fit_microbatch(job);
  Trainer trainer(job, world);
  checkpoint.empty() ? trainer.initialize()
                     : load_checkpoint(trainer.weights(), checkpoint, world, {.allow_unread = true});

  const Config::Path weights = checkpoint.empty() ? job.model.folder : checkpoint;
  if (world.rank() == 0) print_summary(job, as_json ? "" : summary_of_evaluation(job, weights));
  Interruptions interruptions(world);
  const ValidationLosses losses = trainer.validate(interruptions);
  interruptions.rethrow();
  if (world.rank() == 0) as_json ? print_as_json(job, weights, losses) : print_validation(losses);
  world.barrier().wait();
}

}  // namespace braid::train
