#include <braid/checkpoint/checkpoint.h>
#include <braid/checkpoint/manifest.h>
#include <braid/train/job.h>
#include <braid/train/run_folder.h>

#include <fmt/ranges.h>

namespace braid::train {
namespace {

Config supported(Config config) {
  const auto refuse = [](std::string_view key, const auto& value, std::string_view feature, std::string_view valid) {
    throw UsageError("{} = {} needs {}, which this release does not have; set it to {}", key, value, feature, valid);
  };
  if (config.job.device == "cuda") refuse("job.device", "cuda", "GPU support", "cpu");
  if (config.parallel.backend == "nccl") refuse("parallel.backend", "nccl", "GPU support", "auto, shm or gloo");
  if (config.parallel.tp > 1 && config.parallel.split_mode == "tracer") {
    throw UsageError(
        "parallel.tp = {} needs the model's own modules, which a trace no longer has; set parallel.split_mode to "
        "manual",
        config.parallel.tp);
  }
  return config;
}

void check_continues_checkpoints(const Model& model, const Config& config) {
  const Config::Path root = config.job.output / kCheckpointsFolder;
  for (const int64_t step : Checkpoints::steps(root)) {
    const Config::Path folder = Checkpoints::folder(root, step);
    if (!exists(folder / detail::kManifestFile)) continue;
    try {
      const nlohmann::json saved = open_model(folder).shape;
      std::vector<std::string> differences;
      for (const auto& item : model.shape.items()) {
        if (!saved.contains(item.key()) || saved[item.key()] == item.value()) continue;
        differences.push_back(fmt::format("{} {}, not {}", item.key(), saved[item.key()].dump(), item.value().dump()));
      }
      if (differences.empty()) return;
      throw UsageError("'{}' holds checkpoints of another model, with {}; set another job.output",
                       config.job.output.string(), fmt::join(differences, "; "));
    } catch (const DamagedCheckpoint&) {
      continue;  // Resuming names it.
    }
  }
}

Model fitting_model(const Config& config) {
  Model model = make_model(config);
  if (model.context_is_limit && config.training.seq_len > model.context) {
    throw UsageError("training.seq_len is {}, but the model has {} positions; lower it to that",
                     config.training.seq_len, model.context);
  }
  check_continues_checkpoints(model, config);
  return model;
}

}  // namespace

Job::Job(Config settings)
    : config(supported(std::move(settings))),
      model(fitting_model(config)),
      layout(plan_layout(config, model)),
      corpus(Corpus::open(config, model)) {}

}  // namespace braid::train
