#pragma once

#include "config/config.h"
#include "data/counts.h"
#include "data/samples.h"
#include "job/token_set.h"

namespace braid::train {

/// Samples, and what they make of their records.
struct CountedSamples {
  data::Samples samples;
  data::Counts counts;
};

/// How a job's tokens become samples, as data.packing and data.document_mask say.
class Sampling {
 public:
  /// `packed` is whether the samples are whole records. The arguments must outlive this object.
  Sampling(const Config& config, bool packed, const TokenizerFiles& tokenizer, RunCache& cache)
      : config_(config), packed_(packed), tokenizer_(tokenizer), cache_(cache) {}

  /// The token that ends a record in those of the set's files that have no index, if the job needs to know. Throws a
  /// UsageError if it does, and its tokenizer names none.
  std::optional<int32_t> separator(const TokenSet& set) const;

  bool is_packed() const { return packed_; }

  /// Counts the records of `spans`, unless the cache has the result.
  data::Counts count(const TokenSet& set, const std::vector<data::Span>& spans) const;

  /// The samples of `options.spans`. Counts and packs their records, unless the cache has the results. Throws a
  /// UsageError if they give no sample.
  CountedSamples open(const TokenSet& set, data::Samples::Options options) const;

 private:
  const char* key() const { return packed_ ? "data.packing = records" : "data.document_mask"; }
  data::Packing packing_of(const TokenSet& set, const data::Records& records, const data::Counts& counts) const;

  const Config& config_;
  bool packed_;
  const TokenizerFiles& tokenizer_;
  RunCache& cache_;
};

/// For the user: a sentence for each way in which packing has lost some of the records.
std::vector<std::string> packing_notices(const data::Counts& counts, int64_t seq_len);

/// Whether a new run packs whole records of these tokens.
bool packs_records(const Config& config, const data::Tokens& tokens);

}  // namespace braid::train
