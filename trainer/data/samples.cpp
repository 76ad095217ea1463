#include "data/samples.h"

#include <braid/error.h>

#include "support/random.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace braid::data {
namespace {

// A Feistel network permutes the numbers of 2h bits, whatever its round function. With the smallest h that covers
// `count`, applying it until the result is below `count` again permutes those, in at most four tries on average.
uint64_t permuted(uint64_t index, uint64_t count, uint64_t key) {
  constexpr uint64_t kRounds = 8;
  const auto half = (std::bit_width(count) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  while (true) {
    uint64_t left = index >> half;
    uint64_t right = index & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (detail::random_bits(key, (right * kRounds) + round) & mask));
    }
    index = (left << half) | right;
    if (index < count) return index;
  }
}

}  // namespace

std::vector<Span> complement(const std::vector<Span>& spans, int64_t size) {
  std::vector<Span> rest = {{0, size}};
  for (const Span& span : spans) {
    rest.back().end = span.begin;
    rest.push_back({span.end, size});
  }
  return rest;
}

Samples::Samples(Tokens tokens, int64_t seq_len, Options options)
    : tokens_(std::move(tokens)), seq_len_(seq_len), options_(std::move(options)), span_ends_({0}) {
  if (!options_.spans) options_.spans = std::vector<Span>{{0, tokens_.size()}};
  for (const Span& span : *options_.spans) span_ends_.push_back(span_ends_.back() + span.end - span.begin);
  if (seq_len < 1) throw UsageError("seq_len must be at least 1, not {}", seq_len);
  if (token_count() <= seq_len) {
    throw UsageError("the data has {} tokens, but one sample takes seq_len + 1 = {}; give more data or lower seq_len",
                     token_count(), seq_len + 1);
  }
}

int64_t Samples::index(int64_t cursor) const {
  if (const int64_t spread = options_.spread; spread > 0 && spread < per_epoch())
    return static_cast<int64_t>(static_cast<__int128>(cursor % spread) * per_epoch() / spread);
  if (!options_.shuffle_seed) return cursor % per_epoch();
  const uint64_t key =
      detail::random_bits(detail::random_key(*options_.shuffle_seed, "data order"), cursor / per_epoch());
  return static_cast<int64_t>(permuted(cursor % per_epoch(), per_epoch(), key));
}

void Samples::read(int64_t cursor, std::span<int64_t> rows, std::span<int64_t> mask) const {
  const int64_t length = seq_len_ + 1;
  for (int64_t row = 0; row + length <= std::ssize(rows); row += length) {
    const int64_t start = (index(cursor++) * seq_len_) + options_.shift;
    for (int64_t done = 0; done < length;) {
      const int64_t position = (start + done) % token_count();
      const auto end = std::ranges::upper_bound(span_ends_, position);
      const int64_t in_corpus = (*options_.spans)[end - span_ends_.begin() - 1].end - (*end - position);
      const int64_t count = std::min(length - done, *end - position);
      tokens_.read(in_corpus, rows.subspan(row + done, count));
      if (!mask.empty()) tokens_.read_mask(in_corpus, mask.subspan(row + done, count));
      done += count;
    }
  }
}

}  // namespace braid::data
