#include "job/hub_inputs.h"

#include <braid/checkpoint/checkpoint.h>
#include <braid/comm/control.h>

#include "hub/locate.h"
#include "hub/model.h"
#include "job/data_files.h"
#include "job/join.h"

namespace braid::train {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HubSource, name, revision, commit, from_checkpoint)

namespace {

constexpr const char* kHubAnnotation = "trainer.hub";

/// What a checkpoint records, and what rank 0 tells the other ranks.
struct HubRecord {
  HubSource model;
  HubSource tokenizer;
  std::map<std::string, std::string> settings;  ///< The job's `content_settings`.
  int64_t step = 0;                             ///< The step of the record's checkpoint, or 0 for job.branch_from.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HubRecord, model, tokenizer, settings, step)

Config::Path checkpoint_folder(const Config& config, int64_t step) {
  return step == 0 ? config.job.branch_from : Checkpoints::folder(config.job.output / kCheckpointsFolder, step);
}

/// The record of the run's newest checkpoint that can be read. It names nothing if there is none.
HubRecord saved_record(const Config& config) {
  std::vector<int64_t> steps = Checkpoints::steps(config.job.output / kCheckpointsFolder);
  if (steps.empty() && !config.job.branch_from.empty()) steps = {0};
  for (const int64_t step : steps) {
    try {
      const auto annotations = read_annotations(checkpoint_folder(config, step));
      if (!annotations.contains(kHubAnnotation)) break;
      open_model(checkpoint_folder(config, step));
      auto record = nlohmann::json::parse(annotations.at(kHubAnnotation)).get<HubRecord>();
      record.step = step;
      return record;
    } catch (const DamagedCheckpoint&) {
      continue;  // Resuming names it.
    }
  }
  return {};
}

/// What the job's keys name, with the commits of `resolved` where that names the same.
Config::Hub named_inputs(const Config& config, const HubRecord& resolved) {
  const auto source = [](const Config::Path& path, const std::string& revision, const HubSource& earlier) {
    if (!is_on_hub(path)) return HubSource{};
    const HubSource named{.name = path, .revision = revision.empty() ? "main" : revision};
    const bool is_same =
        named.name == earlier.name && (named.revision == earlier.revision || revision == earlier.commit);
    return is_same ? earlier : named;
  };
  return {source(config.model.path, config.model.revision, resolved.model),
          source(config.data.tokenizer, config.data.tokenizer == config.model.path ? config.model.revision : "",
                 resolved.tokenizer)};
}

/// Gives each source of `config.hub` its folder and its commit.
void fetch_inputs(Config& config, Purpose purpose, int64_t step) {
  const auto fetch = [&](const char* key, HubSource& source, const auto& fetch_files) {
    if (source.name.empty()) return;
    if (source.from_checkpoint) {
      source.folder = checkpoint_folder(config, step);
      return;
    }
    const download::Request request{source.name,
                                    purpose == Purpose::Plan ? download::Need::Config : download::Need::Weights,
                                    source.revision, source.commit};
    source.folder = naming_key(key, [&] { return fetch_files(request); });
    source.commit = source.folder.filename();
  };
  fetch("model.path", config.hub.model, [&](const download::Request& request) { return fetch_model(request, config); });
  if (purpose != Purpose::Plan) fetch("data.tokenizer", config.hub.tokenizer, fetch_tokenizer);
}

HubRecord resolve_inputs(Config& config, Purpose purpose) {
  HubRecord saved = purpose == Purpose::Resume ? saved_record(config) : HubRecord();
  saved.model.from_checkpoint = saved.tokenizer.from_checkpoint = saved.settings == content_settings(config);
  config.hub = named_inputs(config, saved);
  fetch_inputs(config, purpose, saved.step);
  return {.model = config.hub.model, .tokenizer = config.hub.tokenizer, .step = saved.step};
}

void pin_revision(Config& config) {
  if (config.hub.model.name.empty()) return;
  config.model.revision = config.hub.model.commit;
  config.given.insert("model.revision");
  config.arguments.push_back("--model.revision=" + config.model.revision);
}

}  // namespace

Config with_hub_inputs(Config config, Purpose purpose, const Group& world) {
  if (!config.model.revision.empty() && !is_on_hub(config.model.path)) {
    throw UsageError("model.revision is for a model's name on the hub, but model.path is {}; remove it",
                     config.model.path.empty() ? "not set" : fmt::format("the path '{}'", config.model.path.string()));
  }
  const bool names_any = is_on_hub(config.model.path) || is_on_hub(config.data.tokenizer);
  std::string resolved = nlohmann::json(HubRecord()).dump();
  without_timeout(world, [&] {
    if (world.rank() == 0 && names_any) resolved = nlohmann::json(resolve_inputs(config, purpose)).dump();
  });
  const auto record = nlohmann::json::parse(broadcast_text(world, resolved)).get<HubRecord>();
  without_timeout(world, [&] {
    if (world.rank() == 0) return;
    config.hub = named_inputs(config, record);
    fetch_inputs(config, purpose, record.step);
  });
  pin_revision(config);
  return config;
}

void annotate_with_hub_inputs(State& state, const Config& config) {
  if (config.hub.model.name.empty() && config.hub.tokenizer.name.empty()) return;
  const HubRecord record{config.hub.model, config.hub.tokenizer, content_settings(config)};
  state.annotate(kHubAnnotation, nlohmann::json(record).dump());
}

}  // namespace braid::train
