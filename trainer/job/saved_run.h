#pragma once

#include <braid/checkpoint/state.h>

#include "hub/model.h"
#include "job/data_record.h"
#include "job/token_set.h"

#include <optional>

namespace braid::train {

// The trainer's own entries in a checkpoint. model.h has the names of those that describe the model.
inline constexpr const char* kSavedStep = "trainer.step";
inline constexpr const char* kSavedCursor = "trainer.cursor";
inline constexpr const char* kSavedData = "trainer.data";
inline constexpr const char* kSavedOrigin = "trainer.origin";

// Its annotations for `SavedRun::branched_from` and `last_metrics`.
inline constexpr const char* kBranchAnnotation = "trainer.branch";
inline constexpr const char* kMetricsAnnotation = "trainer.metrics";

/// What a checkpoint says about the run that saved it, without its weights.
struct SavedRun {
  /// The run's newest checkpoint that can be described, if it has any. The one of `step` alone, if that is given.
  static std::optional<SavedRun> find(const Config& config, RunCache& cache, std::optional<int64_t> step = {});

  /// The run that has saved the checkpoint `folder`.
  static SavedRun read(const Config::Path& folder, const Config& config, RunCache& cache);

  /// The same, for a job that continues the run. Throws a UsageError unless the job has the run's adapters.
  static SavedRun read_to_continue(const Config::Path& folder, const Config& config, RunCache& cache);

  Config::Path folder;
  bool is_other_run = false;  ///< Whether the job is a new branch of this run.
  std::string branched_from;  ///< Identifies the checkpoint that the job's run has branched from, if it has.
  std::string last_metrics;   ///< The step's line of the metrics, if rank 0 may have been lost before it wrote that.
  int64_t step = 0;
  int64_t cursor = 0;
  Config config;         ///< Without paths.
  bool on_gpus = false;  ///< False also if the checkpoint does not say. A reproducible run was then on the CPU.
  Model model;
  std::string origin;  ///< The `origin_of` its first weights.
  DataRecord data;
  std::vector<std::string> notices;

  /// Whether the weights of `first`, which have `its_origin`, are the ones that the run started from.
  bool started_from(const Model& first, const std::string& its_origin) const;
  /// If the tokens are the run's data, the complete record of that.
  std::function<std::optional<DataRecord>(const TokenSet& set)> recognise;
};

/// The steps that have a checkpoint in job.output, as rank 0 has seen them, newest first.
std::vector<int64_t> saved_steps(const Config& config, RunCache& cache);

/// A checksum of all of a model's stored weights, whatever their files and dtype. Empty for a model that starts from
/// the seed.
std::string origin_of(const Model& model, RunCache& cache);

/// Stores the job's settings with each checkpoint of `state`, for `SavedRun::config`.
void annotate_with_settings(State& state, const Config& config);

}  // namespace braid::train
