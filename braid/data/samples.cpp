#include <braid/base/error.h>
#include <braid/data/samples.h>
#include <braid/nn/random.h>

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

Samples::Samples(Tokens tokens, int64_t seq_len, std::optional<uint64_t> shuffle_seed, int64_t begin, int64_t end)
    : tokens_(std::move(tokens)),
      seq_len_(seq_len),
      shuffle_seed_(shuffle_seed),
      begin_(begin),
      count_(std::min(end, tokens_.size()) - begin) {
  if (seq_len < 1) throw UsageError("seq_len must be at least 1, not {}", seq_len);
  if (count_ <= seq_len) {
    throw UsageError("the data has {} tokens, but one sample takes seq_len + 1 = {}; give more data or lower seq_len",
                     count_, seq_len + 1);
  }
}

int64_t Samples::index(int64_t cursor) const {
  if (!shuffle_seed_) return cursor % per_epoch();
  const uint64_t key = detail::random_bits(detail::random_key(*shuffle_seed_, "data order"), cursor / per_epoch());
  return static_cast<int64_t>(permuted(cursor % per_epoch(), per_epoch(), key));
}

void Samples::read(int64_t cursor, std::span<int64_t> rows, std::span<int64_t> mask) const {
  const int64_t length = seq_len_ + 1;
  for (int64_t at = 0; at + length <= std::ssize(rows); at += length) {
    const int64_t start = begin_ + (index(cursor++) * seq_len_);
    tokens_.read(start, rows.subspan(at, length));
    if (!mask.empty()) tokens_.read_mask(start, mask.subspan(at, length));
  }
}

}  // namespace braid::data
