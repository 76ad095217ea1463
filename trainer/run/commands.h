#pragma once

// What the commands of the braid program do. This header has no LibTorch in it.

#include "config/config.h"

#include <optional>

namespace braid::train {

/// Throws a UsageError unless the job can run on this host alone. Starts no rank.
void check_local_job(const Config& config);
/// Does what `check_local_job` does, and also throws unless the job may write to or resume from `job.output`.
void check_local_run(const Config& config);

/// Runs this process's rank of the job to its end. Rank 0 writes the run's folder and prints the progress.
void train(const Config& settings);

/// Runs this process's rank of a few steps beside one process. Rank 0 prints the comparison, and then throws an Error
/// if the two do not agree.
void verify(const Config& config);

/// Throws a UsageError unless the job names weights and data to `evaluate`. Starts no rank.
void check_local_evaluation(const Config& config);

/// Runs this process's rank of one validation, and changes nothing in job.output. Rank 0 prints the losses.
void evaluate(const Config& config, bool as_json);

/// Prints the job's first `samples` as the model gets them, and the counts of its data. Starts no rank, and trains
/// nothing.
void inspect(const Config& config, int64_t samples);

/// The version of braid, and what it was built with.
std::string describe_build();

/// An option that is not set takes its value from the model's generation_config.json.
struct GenerateOptions {
  std::string prompt;
  std::optional<int64_t> tokens;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;
  std::optional<uint64_t> seed;
  std::string tokenizer;
  bool chat = false;  ///< Whether the prompt is a user's message, which the chat template wraps.
  std::optional<std::string> system;
  std::string chat_template;
};

/// Prints the prompt, and then the model's continuation as it is drawn. For a `chat`, it prints only the answer.
void generate(const std::filesystem::path& source, const GenerateOptions& options);

}  // namespace braid::train
