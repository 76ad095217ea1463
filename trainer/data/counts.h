#pragma once

#include "data/record_walk.h"

#include <nlohmann/json.hpp>

#include <string>

namespace braid::data {

/// What becomes of some records in samples of a given length.
struct Counts {
  int64_t records = 0;  ///< 0 if the files do not say where their records end.
  int64_t tokens = 0;
  int64_t trained = 0;  ///< The tokens that are trained on, without those that packing cuts off or drops.

  /// The records' lengths, in tokens.
  int64_t shortest = 0;
  int64_t median = 0;
  int64_t percentile_95 = 0;
  int64_t longest = 0;

  /// The records with each `Fit::Outcome` other than `Whole`. Without packing, a record that lies in two samples counts
  /// as split.
  int64_t split = 0;
  int64_t cut = 0;
  int64_t too_long = 0;
  int64_t untrained = 0;
  int64_t positions = 0;  ///< The positions that packed records fill.
  int64_t needed = 0;     ///< The `seq_len` at which packing neither cuts a record nor finds one too long.

  /// The mean length of the record that a token lies in, or of a sample if that is less. Attention within records costs
  /// what it does in samples of this length.
  double attended = 0;

  std::string boundaries;  ///< A checksum of where the records end. Empty if `records` is 0.

  /// Reads the index and the mask once.
  static Counts of(const Records& records, int64_t seq_len, bool packed);
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Counts, records, tokens, trained, shortest, median, percentile_95, longest, split,
                                   cut, too_long, untrained, positions, needed, attended, boundaries)

}  // namespace braid::data
