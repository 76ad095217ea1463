#pragma once

#include "data/tokens.h"

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace braid::data {

/// The spans of `size` tokens that lie outside `spans`, which are in order.
std::vector<Span> complement(const std::vector<Span>& spans, int64_t size);

/// A corpus as an endless run of samples. Sample i is the `seq_len + 1` tokens from `i * seq_len` on: its inputs, and
/// one further its targets. Each epoch has every sample once.
class Samples {
 public:
  struct Options {
    /// The parts of the corpus to take, joined in order. Unless set, all of it is taken.
    std::optional<std::vector<Span>> spans;
    /// With a seed, each epoch takes the samples in an order of its own.
    std::optional<uint64_t> shuffle_seed;
    /// Every sample begins so many tokens later, and one that passes the end continues at the beginning.
    int64_t shift = 0;
    /// Above 0, an epoch takes at most so many samples, at even distances.
    int64_t spread = 0;
  };

  /// Throws a UsageError if there are fewer tokens than one sample takes.
  Samples(Tokens tokens, int64_t seq_len, Options options);

  const Tokens& tokens() const { return tokens_; }
  int64_t token_count() const { return span_ends_.back(); }
  int64_t per_epoch() const { return (token_count() - 1) / seq_len_; }
  void set_shift(int64_t shift) { options_.shift = shift; }

  /// The sample at position `cursor` of the run. Takes constant time and memory.
  int64_t index(int64_t cursor) const;

  /// Fills `rows` with as many samples as it has room for, from position `cursor` on, and `mask`, unless it is
  /// empty, with their `Tokens::read_mask`.
  void read(int64_t cursor, std::span<int64_t> rows, std::span<int64_t> mask = {}) const;

 private:
  Tokens tokens_;
  int64_t seq_len_;
  Options options_;
  std::vector<int64_t> span_ends_;  // 0, and then the number of tokens after each span.
};

}  // namespace braid::data
