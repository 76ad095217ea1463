#pragma once

// The data that a job validates on, as its `validation` keys describe it.

#include "data/counts.h"
#include "data/mixture.h"
#include "job/data_record.h"
#include "job/sampling.h"

namespace braid::train {

/// Samples that get a loss of their own.
struct ValidationSet {
  std::string name;  ///< Its name in validation.sets. Empty for validation.path or validation.fraction.
  data::Mixture samples;
  data::Counts counts;
  int64_t taken = 0;     ///< How many of the samples a validation takes.
  std::string checksum;  ///< The digest of the set's own files, if it has any.
};

/// Throws a UsageError for `validation` keys that contradict each other, or have no effect.
void check_validation_keys(const Config& config);

/// The set of the `tokens` of validation.path, or of that name in validation.sets.
ValidationSet open_validation_files(const Config& config, const std::string& name, const TokenSet& tokens,
                                    const Sampling& sampling);

/// The set of validation.fraction: the part of the training data's `tokens` that `record` holds out.
ValidationSet open_held_out(const Config& config, const DataRecord& record, const TokenSet& tokens,
                            const Sampling& sampling);

}  // namespace braid::train
