#include "job/branch.h"

#include <braid/checkpoint/checkpoint.h>

#include "config/lr_schedule.h"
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
  // The parent's checkpoint may have been removed since, and then only its name can be compared.
  const std::string identity =
      parent.filename().string() + " " + (is_checkpoint(parent) ? cache.checksum_of(parent / "manifest.json") : "");
  if (saved && !saved->branched_from.starts_with(identity)) {
    throw UsageError(
        "job.output '{}' holds a run that has not branched from '{}'. A branch is a new run; set another job.output",
        config.job.output.string(), parent.string());
  }
  if (saved || !saved_steps(config, cache).empty()) return saved;
  check_is_checkpoint("job.branch_from", parent);
  saved = naming_key("job.branch_from", [&] { return SavedRun::read_to_continue(parent, config, cache); });
  saved->branched_from = identity;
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
  const int64_t end = decay_end(config);
  if (parent.config.optimizer.decay != "constant" || optimizer.decay == "constant" || optimizer.decay_steps > 0 ||
      parent.step <= optimizer.warmup_steps || end <= parent.step)
    return;
  throw UsageError(
      "optimizer.decay would begin right after the warm-up, so the learning rate would drop at once at the branch. To "
      "decay from step {} on, set optimizer.decay_steps to {}",
      parent.step, end - parent.step);
}

}  // namespace braid::train
