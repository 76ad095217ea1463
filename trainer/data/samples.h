#pragma once

#include "data/packing.h"
#include "data/tokens.h"

#include <cstdint>
#include <optional>
#include <vector>

namespace braid::data {

/// The spans of `size` tokens that lie outside `spans`, which are in order.
std::vector<Span> complement(const std::vector<Span>& spans, int64_t size);

/// One row of a batch. Each member has `seq_len` values.
struct Sample {
  static constexpr int64_t kNoTarget = -1;

  std::vector<int64_t> inputs;
  std::vector<int64_t> targets;    ///< The token that follows each input, or `kNoTarget` if that is not trained on.
  std::vector<int64_t> positions;  ///< Counted from each record's start. Empty if the sample has no segments.
  int64_t padding = 0;             ///< So many inputs at the end are no tokens. Their inputs and positions are 0.
};

/// A corpus as an endless run of samples. Each epoch has every sample once. Without a packing, sample i is the
/// `seq_len + 1` tokens from `i * seq_len` on: its inputs, and one further its targets.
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
    /// If set, it lists the records of each sample, and each record is a segment.
    std::optional<Packing> packing;
    /// Without a packing, whether each document is a segment. No target then lies in the next document.
    bool document_mask = false;
    std::optional<int32_t> separator;  ///< For `Tokens::record_ends`.
  };

  /// Throws a UsageError if a corpus without a packing has fewer tokens than one sample takes.
  Samples(Tokens tokens, int64_t seq_len, Options options);

  const Tokens& tokens() const { return tokens_; }
  int64_t token_count() const { return span_ends_.back(); }
  int64_t per_epoch() const { return options_.packing ? options_.packing->samples() : (token_count() - 1) / seq_len_; }
  bool is_packed() const { return options_.packing.has_value(); }
  void set_shift(int64_t shift) { options_.shift = shift; }

  /// Which sample of an epoch is at position `cursor` of the run. Takes constant time and memory.
  int64_t index(int64_t cursor) const;

  /// The sample at position `cursor` of the run.
  Sample read(int64_t cursor) const;

 private:
  std::vector<Span> stream_spans(int64_t sample) const;
  Sample read_stream(int64_t sample) const;
  Sample read_packed(const std::vector<Span>& records) const;
  void append(const std::vector<Span>& text, Sample& sample) const;

  Tokens tokens_;
  int64_t seq_len_;
  Options options_;
  std::vector<int64_t> span_ends_;  // 0, and then the number of tokens after each span.
};

}  // namespace braid::data
