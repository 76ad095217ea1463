#pragma once

#include <braid/data/tokens.h>

#include <cstdint>
#include <optional>
#include <span>

namespace braid::data {

/// A corpus as an endless run of samples. Sample i is the `seq_len + 1` tokens from `i * seq_len` on: its inputs, and
/// one further its targets. Each epoch has every sample once; with a seed, in an order of its own.
class Samples {
 public:
  /// Throws a UsageError if the corpus is shorter than one sample.
  Samples(Tokens tokens, int64_t seq_len, std::optional<uint64_t> shuffle_seed);

  const Tokens& tokens() const { return tokens_; }
  int64_t per_epoch() const { return (tokens_.size() - 1) / seq_len_; }

  /// The sample at position `cursor` of the run. Takes constant time and memory.
  int64_t index(int64_t cursor) const;

  /// Fills `rows` with as many samples as it has room for, from position `cursor` on.
  void read(int64_t cursor, std::span<int64_t> rows) const;

 private:
  Tokens tokens_;
  int64_t seq_len_;
  std::optional<uint64_t> shuffle_seed_;
};

}  // namespace braid::data
