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
  /// Of the tokens from `begin` up to `end`. Throws a UsageError if they are fewer than one sample's.
  Samples(Tokens tokens, int64_t seq_len, std::optional<uint64_t> shuffle_seed, int64_t begin = 0,
          int64_t end = INT64_MAX);

  const Tokens& tokens() const { return tokens_; }
  int64_t token_count() const { return count_; }
  int64_t per_epoch() const { return (count_ - 1) / seq_len_; }

  /// The sample at position `cursor` of the run. Takes constant time and memory.
  int64_t index(int64_t cursor) const;

  /// Fills `rows` with as many samples as it has room for, from position `cursor` on, and `mask`, unless it is
  /// empty, with their `Tokens::read_mask`.
  void read(int64_t cursor, std::span<int64_t> rows, std::span<int64_t> mask = {}) const;

 private:
  Tokens tokens_;
  int64_t seq_len_;
  std::optional<uint64_t> shuffle_seed_;
  int64_t begin_;
  int64_t count_;
};

}  // namespace braid::data
