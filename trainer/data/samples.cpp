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
  if (!options_.packing && token_count() <= seq_len) {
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

Sample Samples::read(int64_t cursor) const {
  return options_.packing ? read_packed(options_.packing->records_of(index(cursor))) : read_stream(index(cursor));
}

// Where the corpus has the `seq_len + 1` tokens of a sample that is not packed.
std::vector<Span> Samples::stream_spans(int64_t sample) const {
  std::vector<Span> spans;
  const int64_t start = (sample * seq_len_) + options_.shift;
  for (int64_t done = 0; done <= seq_len_; done += spans.back().size()) {
    const int64_t position = (start + done) % token_count();
    const auto end = std::ranges::upper_bound(span_ends_, position);
    const int64_t in_corpus = (*options_.spans)[end - span_ends_.begin() - 1].end - (*end - position);
    spans.push_back({in_corpus, in_corpus + std::min(seq_len_ + 1 - done, *end - position)});
  }
  return spans;
}

Sample Samples::read_stream(int64_t sample) const {
  const std::vector<Span> spans = stream_spans(sample);
  Sample result;
  append(spans, result);
  if (!options_.document_mask) return result;

  std::vector<int64_t>& positions = result.positions;
  for (const Span& span : spans) {
    std::vector<int64_t> ends = tokens_.record_ends(span, options_.separator);
    ends.push_back(span.end);
    for (int64_t begin = span.begin; const int64_t end : ends) {
      for (int64_t position = 0; position < end - begin; ++position) positions.push_back(position);
      begin = end;
    }
  }
  for (int64_t i = 0; i < seq_len_; ++i) {
    if (positions[i + 1] == 0) result.targets[i] = Sample::kNoTarget;
  }
  positions.pop_back();
  return result;
}

Sample Samples::read_packed(const std::vector<Span>& records) const {
  Sample result;
  for (const Span& record : records) {
    append({record}, result);
    for (int64_t position = 0; position + 1 < record.size(); ++position) result.positions.push_back(position);
  }
  result.padding = seq_len_ - std::ssize(result.inputs);
  result.inputs.resize(seq_len_);
  result.targets.resize(seq_len_, Sample::kNoTarget);
  result.positions.resize(seq_len_);
  return result;
}

// All tokens of `text` but the last become inputs, and all but the first become targets.
void Samples::append(const std::vector<Span>& text, Sample& sample) const {
  std::vector<int64_t> tokens;
  std::vector<int64_t> mask;
  for (const Span& span : text) {
    tokens.resize(tokens.size() + span.size());
    mask.resize(tokens.size());
    tokens_.read(span.begin, std::span(tokens).last(span.size()));
    tokens_.read_mask(span.begin, std::span(mask).last(span.size()));
  }
  for (size_t i = 1; i < tokens.size(); ++i) {
    sample.inputs.push_back(tokens[i - 1]);
    sample.targets.push_back(mask[i] != 0 ? tokens[i] : Sample::kNoTarget);
  }
}

}  // namespace braid::data
