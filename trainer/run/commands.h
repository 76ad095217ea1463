#pragma once

// What the commands of the braid program do. This header has no LibTorch in it.

#include "config/config.h"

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

/// The version of braid, and what it was built with.
std::string describe_build();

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
