#include "job/branch.h"

#include <braid/checkpoint/checkpoint.h>

#include "job/data_files.h"

#include <fmt/ranges.h>

namespace braid::train {

void check_is_checkpoint(std::string_view key, const Config::Path& folder) {
  if (is_checkpoint(folder)) return;
  for (const Config::Path& root : {folder / kCheckpointsFolder, folder, folder.parent_path()}) {
    const std::vector<int64_t> steps = Checkpoints::steps(root);
    if (steps.empty()) continue;
    throw UsageError("{} '{}' is no checkpoint; give one such as '{}'. That run has kept the steps {}", key,
                     folder.string(), Checkpoints::folder(root, steps.front()).string(), fmt::join(steps, ", "));
  }
  throw UsageError("{} '{}' is no checkpoint; give a folder such as RUN/checkpoints/step-1000", key, folder.string());
}

std::optional<SavedRun> find_run_to_continue(const Config& config, RunCache& cache, std::optional<int64_t> step) {
  const Config::Path& parent = config.job.branch_from;
  std::optional<SavedRun> saved = SavedRun::find(config, cache, step);
  if (parent.empty()) return saved;
  // The parent's checkpoint may have been moved or removed since, so only its name can be compared.
  if (saved && saved->branched_from != parent.filename()) {
    throw UsageError(
        "job.output '{}' holds a run that has not branched from '{}'. A branch is a new run; set another job.output",
        config.job.output.string(), parent.string());
  }
  if (saved || !Checkpoints::steps(config.job.output / kCheckpointsFolder).empty()) return saved;
  check_is_checkpoint("job.branch_from", parent);
  saved = naming_key("job.branch_from", [&] { return SavedRun::read(parent, config, cache); });
  saved->branched_from = parent.filename();
  saved->is_other_run = true;
  return saved;
}

void check_branch(const SavedRun& parent, const Config& config) {
  const int64_t steps = config.training.steps;
  if (steps <= parent.step) {
    throw UsageError("a branch continues after step {} of its parent, but training.steps is {}; raise {} beyond that",
                     parent.step, steps, config.training.epochs > 0 ? "training.epochs" : "it");
  }
  const auto& optimizer = config.optimizer;
  const int64_t end = optimizer.decay_end > 0 ? optimizer.decay_end : steps;
  if (parent.config.optimizer.decay != "constant" || optimizer.decay == "constant" || optimizer.decay_steps > 0 ||
      parent.step <= optimizer.warmup_steps || end <= parent.step)
    return;
  throw UsageError(
      "optimizer.decay would begin right after the warm-up, so the learning rate would drop at once at the branch. To "
      "decay from step {} on, set optimizer.decay_steps to {}",
      parent.step, end - parent.step);
}

}  // namespace braid::train
