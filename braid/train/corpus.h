#pragma once

#include <braid/data/samples.h>
#include <braid/train/model.h>

#include <optional>

namespace braid::train {

/// A job's data, as the `data` and `validation` keys describe it.
struct Corpus {
  /// Tokenises text into the run's folder, unless that has been done. Throws a UsageError for unfit data.
  static Corpus open(const Config& config, const Model& model);

  data::Samples training;
  std::optional<data::Samples> validation;
  TokenizerFiles tokenizer;  ///< Empty if the data is tokens, and nothing says whose.
  size_t files = 0;
  int64_t validation_samples = 0;  ///< The first so many are taken.
};

}  // namespace braid::train
