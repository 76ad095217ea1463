#include "job/saved_run.h"

#include <braid/checkpoint/checkpoint.h>

#include "hub/adapters.h"
#include "hub/weights.h"
#include "job/hub_inputs.h"
#include "job/migration.h"
#include "job/run_folder.h"

#include <fmt/ranges.h>

namespace braid::train {
namespace {

constexpr const char* kSettingsAnnotation = "trainer.settings";
constexpr const char* kOptionsAnnotation = "trainer.options";
constexpr const char* kDeviceAnnotation = "trainer.device";

/// Throws a UsageError unless the job has the parameters that the checkpoint holds, on the same frozen weights.
void check_same_adapters(const Model& saved, const Config& config) {
  const Config::Path run = saved.folder.parent_path().parent_path();
  const auto refuse = [&](const std::string& before) {
    throw UsageError(
        "'{}' holds checkpoints of a run with {}, which no resumed run can change. To start a new run, set another "
        "job.output; to start it from that run's result, also pass --model.path '{}'",
        run.string(), before, run.string());
  };
  const SavedAdapters adapters = saved.saved_adapters.value_or(SavedAdapters());
  if (adapters.keys.rank != config.lora.rank) refuse(fmt::format("lora.rank = {}", adapters.keys.rank));
  if (config.lora.rank == 0) return;
  const Adapters before(saved, adapters.keys);
  if (before.options().targets != Adapters(saved, config.lora).options().targets)
    refuse(fmt::format("lora.targets = {}", before.targets()));
  if (adapters.base.checksum.empty() && adapters.base.seed != config.job.seed)
    refuse(fmt::format("frozen weights from job.seed = {}", adapters.base.seed));
}

/// All that a checkpoint says of its run. Reading it takes the whole manifest, so rank 0 does that for all ranks.
struct RunTexts {
  CheckpointTexts of_model;
  int64_t step = 0;
  int64_t cursor = 0;
  std::string origin;
  std::string data;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunTexts, of_model.annotations, of_model.settings, of_model.tokenizer, step, cursor,
                                   origin, data)

RunTexts read_run_texts(const Config::Path& folder, RunCache& cache) {
  const std::string key = "checkpoint " + folder.filename().string();
  if (cache.shared().contains(key)) return cache.shared()[key];
  RunTexts texts;
  texts.of_model = CheckpointTexts::read(folder, State()
                                                     .add(kSavedStep, texts.step)
                                                     .add(kSavedCursor, texts.cursor)
                                                     .add(kSavedOrigin, texts.origin)
                                                     .add(kSavedData, texts.data));
  return cache.shared()[key] = texts;
}

}  // namespace

SavedRun SavedRun::read(const Config::Path& folder, const Config& config, RunCache& cache) {
  auto [of_model, step, cursor, origin, data] = read_run_texts(folder, cache);
  auto& annotations = of_model.annotations;
  SavedRun run{.folder = folder,
               .branched_from = annotations[kBranchAnnotation],
               .last_metrics = annotations[kMetricsAnnotation],
               .step = step,
               .cursor = cursor,
               .model = open_checkpoint(folder, of_model),
               .origin = origin};
  if (!annotations.contains(kSettingsAnnotation)) return migrate_from_0_1(std::move(run), data, config, cache);

  run.config = from_toml(annotations.at(kSettingsAnnotation), folder);
  nlohmann::json::parse(annotations.at(kOptionsAnnotation)).get_to(run.config.overridden);
  run.on_gpus = annotations.contains(kDeviceAnnotation) && annotations.at(kDeviceAnnotation) == "cuda";
  run.data = DataRecord::from_json(data);
  run.recognise = [record = run.data](const TokenSet& set) {
    return set.digest.checksum == record.checksum ? std::optional(record) : std::nullopt;
  };
  return run;
}

SavedRun SavedRun::read_to_continue(const Config::Path& folder, const Config& config, RunCache& cache) {
  SavedRun run = read(folder, config, cache);
  check_same_adapters(run.model, config);
  describe_adapters(run.model, config);
  return run;
}

std::vector<int64_t> saved_steps(const Config& config, RunCache& cache) {
  if (!cache.shared().contains("steps"))
    cache.shared()["steps"] = Checkpoints::steps(config.job.output / kCheckpointsFolder);
  return cache.shared()["steps"];
}

std::optional<SavedRun> SavedRun::find(const Config& config, RunCache& cache, std::optional<int64_t> step) {
  const Config::Path root = config.job.output / kCheckpointsFolder;
  for (const int64_t candidate : step ? std::vector{*step} : saved_steps(config, cache)) {
    try {
      return read_to_continue(Checkpoints::folder(root, candidate), config, cache);
    } catch (const DamagedCheckpoint&) {
      if (step) throw;  // Otherwise resuming names it.
    }
  }
  return std::nullopt;
}

bool SavedRun::started_from(const Model& first, const std::string& its_origin) const {
  return its_origin == origin || origin_as_in_0_1(first) == origin;
}

std::string origin_of(const Model& model, RunCache& cache) {
  if (model.folder.empty()) return "";
  StoredWeights weights(model);
  return cache.remember("weights", weights.files(), [&] { return weights.checksum(); });
}

void annotate_with_settings(State& state, const Config& config) {
  Config in_steps = config;  // The learning rates follow from training.steps, however the job has counted them.
  in_steps.given.erase("training.epochs");
  state.annotate(kSettingsAnnotation, to_toml(in_steps));
  state.annotate(kOptionsAnnotation, nlohmann::json(config.overridden).dump());
  state.annotate(kDeviceAnnotation, config.on_gpus() ? "cuda" : "cpu");
  annotate_with_hub_inputs(state, config);
}

}  // namespace braid::train
