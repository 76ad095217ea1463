#pragma once

#include <braid/train/config.h>
#include <braid/train/corpus.h>
#include <braid/train/layout.h>
#include <braid/train/model.h>

namespace braid::train {

inline constexpr const char* kSavedOrigin = "trainer.origin";

/// A configuration with all that follows from it. Making one checks it, and takes no rank and no weights.
struct Job {
  /// Throws a UsageError for a job that cannot run.
  explicit Job(Config settings);

  /// What decides which samples a step takes.
  std::string describe_data() const;

  Config config;
  Model model;
  std::string origin;  ///< Tells apart the folders that runs have started from. Empty for a run from the seed.
  Layout layout;
  Corpus corpus;
};

}  // namespace braid::train
