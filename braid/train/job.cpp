#include <braid/train/job.h>

namespace braid::train {
namespace {

Config supported(Config config) {
  const auto refuse = [](std::string_view key, const auto& value, std::string_view feature, std::string_view valid) {
    throw UsageError("{} = {} needs {}, which this release does not have; set it to {}", key, value, feature, valid);
  };
  if (config.job.device == "cuda") refuse("job.device", "cuda", "GPU support", "cpu");
  if (config.parallel.backend == "nccl") refuse("parallel.backend", "nccl", "GPU support", "auto, shm or gloo");
  if (config.parallel.tp > 1) refuse("parallel.tp", config.parallel.tp, "tensor parallelism", "1");
  if (config.training.reproducible) refuse("training.reproducible", true, "order-independent sums", "false");
  if (config.checkpoint.interval > 0) refuse("checkpoint.interval", config.checkpoint.interval, "checkpoints", "0");
  return config;
}

data::Samples open_samples(const Config& config, const Model& model) {
  if (config.data.path.empty()) throw UsageError("the job needs data: set data.path to text or to a .npy of tokens");
  try {
    data::Tokens tokens(config.data.path, model.vocabulary);
    for (const char* tokenizer : {"tokenizer.json", "tokenizer.model"}) {
      if (!tokens.is_text() || config.model.path.empty() || !exists(config.model.path / tokenizer)) continue;
      throw UsageError("text is read as bytes, but the model expects the tokens of '{}'; give them as a 1-D .npy file",
                       (config.model.path / tokenizer).string());
    }
    return {std::move(tokens), config.training.seq_len,
            config.data.shuffle ? std::optional<uint64_t>(config.job.seed) : std::nullopt};
  } catch (const UsageError& error) {
    throw UsageError("data.path: {}", error.what());
  }
}

}  // namespace

Job::Job(Config settings)
    : config(supported(std::move(settings))),
      model(make_model(config)),
      layout(plan_layout(config, model)),
      samples(open_samples(config, model)) {}

}  // namespace braid::train
