#pragma once

#include "config/config.h"
#include "hub/model.h"
#include "job/corpus.h"
#include "job/epochs.h"
#include "job/layout.h"

#include <optional>

namespace braid::train {

/// Where a job takes up a saved run.
struct Resumption {
  int64_t step = 0;
  int64_t cursor = 0;               ///< The next sample, in the job's own data and sample length.
  Config::Path folder;              ///< The checkpoint.
  bool is_new_branch = false;       ///< Whether that checkpoint is another run's.
  std::string branched_from;        ///< As in `SavedRun`.
  std::string last_metrics;         ///< As in `SavedRun`.
  std::vector<std::string> report;  ///< Sentences for the user on what has changed.
};

/// A configuration with all that follows from it.
struct Job {
  /// Takes no rank and loads no model. Throws a UsageError for a job that cannot run, or that may not resume `saved`.
  /// A job that resumes nothing may still divide its data as the run `divided_as` did.
  static Job open(Config config, RunCache& cache, const std::optional<SavedRun>& saved = {},
                  const std::optional<SavedRun>& divided_as = {});

  /// The samples of the step that begins at sample `cursor` of the run.
  Range batch_at(int64_t cursor) const { return train::batch_at(config, corpus.training.per_epoch(), cursor); }

  /// All that the user should be told before the first step.
  std::vector<std::string> notices() const;

  Config config;
  Model model;
  std::string origin;  ///< The checksum of the weights that the run started from. Empty for a run from the seed.
  Layout layout;
  Corpus corpus;
  std::optional<Resumption> resumption;
};

}  // namespace braid::train
