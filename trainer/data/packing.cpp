#include "data/packing.h"

#include "data/token_writer.h"

#include <algorithm>
#include <array>
#include <map>

namespace braid::data {
namespace {

// Checkpoints count in the samples that this number gives, so it never changes.
constexpr size_t kRecordsAtOnce = 8192;

// A span is stored as three tokens: its beginning, as two digits of this base, and its size.
constexpr int64_t kPositionBase = int64_t{1} << 31;
constexpr int64_t kTokensOfASpan = 3;

using SampleSpans = std::vector<Span>;

/// The samples are in the order of their first records.
std::vector<SampleSpans> best_fit_decreasing(std::vector<Span> records, int64_t seq_len) {
  std::ranges::stable_sort(records, std::greater(), &Span::size);
  std::vector<SampleSpans> samples;
  std::multimap<int64_t, size_t> by_room;
  for (const Span& record : records) {
    const int64_t positions = record.size() - 1;
    auto fullest = by_room.lower_bound(positions);
    if (fullest == by_room.end()) {
      fullest = by_room.emplace(seq_len, samples.size());
      samples.emplace_back();
    }
    const auto [room, sample] = *fullest;
    by_room.erase(fullest);
    by_room.emplace(room - positions, sample);
    samples[sample].push_back(record);
  }
  for (SampleSpans& sample : samples) std::ranges::sort(sample, {}, &Span::begin);
  std::ranges::sort(samples, {}, [](const SampleSpans& sample) { return sample.front().begin; });
  return samples;
}

void write_samples(const std::vector<SampleSpans>& samples, TokenWriter& writer) {
  for (const SampleSpans& sample : samples) {
    for (const Span& span : sample) {
      writer.append(std::array{static_cast<int32_t>(span.begin / kPositionBase),
                               static_cast<int32_t>(span.begin % kPositionBase), static_cast<int32_t>(span.size())});
    }
    writer.end_record(RecordKind::Text);
  }
}

}  // namespace

Fit Fit::of(Span record, int64_t seq_len, MaskReader& mask) {
  const auto [count, end] = mask.trained_in({record.begin + 1, record.end});
  if (count == 0) return {Outcome::Untrained};
  const int64_t needed = end - record.begin - 1;
  if (needed <= seq_len) return {Outcome::Whole, {record.begin, end}, count, needed};
  if (count == record.size() - 1) return {Outcome::Split, record, count, needed};
  const MaskReader::Trained first = mask.trained_in({record.begin + 1, record.begin + 1 + seq_len});
  if (first.count == 0) return {.outcome = Outcome::TooLong, .needed = needed};
  return {Outcome::Cut, {record.begin, first.end}, first.count, needed};
}

void pack(const Records& records, int64_t seq_len, const std::filesystem::path& output) {
  TokenWriter writer(output, kPositionBase, 0666);
  MaskReader mask(records.tokens);
  std::vector<Span> waiting;
  records.for_each("packing", [&](Span record) {
    const Span kept = Fit::of(record, seq_len, mask).kept;
    for (int64_t begin = kept.begin; begin + 1 < kept.end; begin += seq_len) {
      waiting.push_back({begin, std::min(begin + seq_len + 1, kept.end)});
      if (waiting.size() == kRecordsAtOnce)
        write_samples(best_fit_decreasing(std::exchange(waiting, {}), seq_len), writer);
    }
  });
  write_samples(best_fit_decreasing(std::move(waiting), seq_len), writer);
  writer.finish({});
}

Packing::Packing(const std::filesystem::path& file)
    : file_(std::make_shared<TokenFile>(file, Rules::Current, /*sampled_bytes=*/1 << 16)) {}

std::vector<Span> Packing::records_of(int64_t sample) const {
  const Span stored = file_->records.value().span_of(sample);
  StampedFile::Reader reader(*file_->tokens.file);
  std::vector<int64_t> values(stored.size());
  file_->tokens.layout.type.decode(file_->tokens.read(reader, stored.begin, stored.size()), values);
  std::vector<Span> spans;
  for (size_t i = 0; i < values.size(); i += kTokensOfASpan) {
    const int64_t begin = (values[i] * kPositionBase) + values[i + 1];
    spans.push_back({begin, begin + values[i + 2]});
  }
  return spans;
}

}  // namespace braid::data
