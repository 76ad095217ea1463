#pragma once

// What the commands of the braid program do. This header has no LibTorch in it.

#include "config/config.h"

namespace braid::train {

/// Throws a UsageError unless the job can run on this host alone. Starts no rank.
void check_local_job(const Config& config);
/// The same, and unless `job.output` is free for it.
void check_local_run(const Config& config);

/// Runs this process's rank of the job to its end. Rank 0 writes the run's folder and prints the progress.
void train(const Config& settings);

/// Runs this process's rank of a few steps beside one process. Rank 0 prints the comparison, and then throws an Error
/// if the two do not agree.
void verify(const Config& config);

/// Throws a UsageError unless the job has a model and a number of ranks to plan for.
void check_plan(const Config& config);
/// How many ranks `plan` needs on this host to measure it.
int64_t ranks_to_plan_with(const Config& config);
/// Runs this process's rank of that. Rank 0 prints the best layouts.
void plan(const Config& config, bool as_json);

/// The version of braid, and what it was built with.
std::string describe_build();

/// Writes the model of a run, a checkpoint or a Hugging Face folder into a new or empty folder, as transformers
/// loads it. `dtype` is float32, bfloat16 or float16.
void export_model(const std::filesystem::path& source, const std::filesystem::path& destination,
                  const std::string& dtype);

struct GenerateOptions {
  std::string prompt;
  int64_t tokens = 200;
  double temperature = 0.8;
  int64_t top_k = 0;
  double top_p = 0.95;
  uint64_t seed = 0;
  std::string tokenizer;
};

/// Prints the prompt, and then the model's continuation as it is drawn.
void generate(const std::filesystem::path& source, const GenerateOptions& options);

}  // namespace braid::train
