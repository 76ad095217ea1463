#include <braid/checkpoint/checkpoint.h>
#include <braid/checkpoint/manifest.h>
#include <braid/train/job.h>
#include <braid/train/join.h>
#include <braid/train/run_folder.h>
#include <braid/train/weights.h>

#include <fmt/ranges.h>

namespace braid::train {
namespace {

Config supported(Config config) {
  uses_gpus(config);
  for (const char* key : {"plan.memory", "plan.hardware"}) {
    if (config.overridden.contains(key) && !config.given.contains("parallel.auto")) {
      throw UsageError("{} is for planning; add --parallel.auto N, or remove it", key);
    }
  }
  if (config.parallel.tp > 1 && config.parallel.split_mode == "tracer") {
    throw UsageError(
        "parallel.tp = {} needs the model's own modules, which a trace no longer has; set parallel.split_mode to "
        "manual",
        config.parallel.tp);
  }
  if (!config.parallel.schedule_file.empty() && config.parallel.schedule != "1F1B") {
    throw UsageError("parallel.schedule and parallel.schedule_file are both set; remove one of them");
  }
  return config;
}

/// A checksum of the start of the last weight.
std::string origin_of(const Model& model) {
  constexpr int64_t kLookedAt = 4096;
  if (model.folder.empty()) return "";
  StoredWeights weights(model);
  const at::Tensor start =
      weights.read(weights.names().back()).flatten().slice(0, 0, kLookedAt).to(at::kFloat).contiguous();
  return detail::checksum({static_cast<const char*>(start.const_data_ptr()), start.nbytes()});
}

/// Refuses a job that is not the run that `folder` is a checkpoint of. Gives it that run's tokenizer and origin.
void take_up(const Config::Path& folder, const Config& config, Model& model, std::string& origin) {
  const Model saved = open_model(folder);
  std::string saved_origin;
  load_checkpoint(State().add(kSavedOrigin, saved_origin), folder, Group(), {.allow_unread = true});

  std::vector<std::string> differences;
  for (const auto& item : model.shape.items()) {
    if (!saved.shape.contains(item.key()) || saved.shape[item.key()] == item.value()) continue;
    differences.push_back(
        fmt::format("{} {}, not {}", item.key(), saved.shape[item.key()].dump(), item.value().dump()));
  }
  if (!origin.empty() && origin != saved_origin)
    differences.emplace_back("other first weights than those of model.path");
  if (!config.data.tokenizer.empty() && !saved.tokenizer.empty() &&
      read_tokenizer_files(config.data.tokenizer)[kTokenizerFile] != saved.tokenizer.at(kTokenizerFile)) {
    differences.emplace_back("another tokenizer than data.tokenizer");
  }
  if (!differences.empty()) {
    throw UsageError("'{}' holds checkpoints of another model, with {}; set another job.output",
                     config.job.output.string(), fmt::join(differences, "; "));
  }
  if (!saved.tokenizer.empty()) model.tokenizer = saved.tokenizer;
  origin = saved_origin;
}

/// Returns the job's origin.
std::string fit_to_checkpoints(const Config& config, Model& model) {
  std::string origin = origin_of(model);
  const Config::Path root = config.job.output / kCheckpointsFolder;
  for (const int64_t step : Checkpoints::steps(root)) {
    const Config::Path folder = Checkpoints::folder(root, step);
    try {
      if (!exists(folder / detail::kManifestFile)) continue;
      take_up(folder, config, model, origin);
      break;
    } catch (const DamagedCheckpoint&) {
      continue;  // Resuming names it.
    }
  }
  return origin;
}

Model fitting_model(const Config& config) {
  Model model = make_model(config);
  if (model.context_is_limit && config.training.seq_len > model.context) {
    throw UsageError("training.seq_len is {}, but the model has {} positions; lower it to that",
                     config.training.seq_len, model.context);
  }
  return model;
}

}  // namespace

Job::Job(Config settings)
    : config(supported(std::move(settings))),
      model(fitting_model(config)),
      origin(fit_to_checkpoints(config, model)),
      layout(plan_layout(config, model)),
      corpus(Corpus::open(config, model)) {}

std::string Job::describe_data() const {
  constexpr int64_t kLookedAt = 4096;
  std::vector<int64_t> start(std::min(kLookedAt, corpus.training.token_count()));
  corpus.training.tokens().read(0, start);
  return fmt::format("{} tokens (their start hashes to {:.8}) in samples of {}, {}", corpus.training.token_count(),
                     detail::checksum(fmt::to_string(fmt::join(start, " "))), config.training.seq_len,
                     config.data.shuffle ? fmt::format("shuffled by seed {}", config.job.seed) : "in order");
}

}  // namespace braid::train
