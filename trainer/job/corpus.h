#pragma once

#include "job/data_files.h"
#include "job/saved_run.h"
#include "job/validation.h"

#include <optional>

namespace braid::train {

/// A job's data, as the `data` and `validation` keys describe it.
struct Corpus {
  /// Tokenises text into the cache, unless that has been done. `tokenizer` is the one that the job or its model names,
  /// if any. If the data is that of the `saved` run, it is divided as that run divided it. Throws a UsageError for
  /// unfit data.
  static Corpus open(const Config& config, const Model& model, const TokenizerFiles& tokenizer,
                     const std::optional<SavedRun>& saved, RunCache& cache);

  /// Every token file and mask that the samples are read from.
  std::vector<std::filesystem::path> token_files() const;

  data::Mixture training;
  data::Counts counts;  ///< Of the training samples.
  DataRecord record;
  bool continues_saved_run = false;  ///< Whether the training samples are cut from the tokens of the saved run's.
  size_t files = 0;
  TokenizerFiles tokenizer;  ///< Empty if the data is tokens, and nothing says whose.

  std::vector<ValidationSet> validation;  ///< In the order of their names.
  std::vector<DataNotice> notices;
};

}  // namespace braid::train
