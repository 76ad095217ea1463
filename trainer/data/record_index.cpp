#include "data/record_index.h"

#include <braid/error.h>

#include <algorithm>
#include <ranges>

namespace braid::data {

RecordIndex::RecordIndex(std::shared_ptr<const StampedFile> file, ArrayLayout ends, RecordKind kind)
    : file_(std::move(file)), ends_(ends), kind_(kind) {}

// bin.cpp describes the file.
RecordIndex RecordIndex::of_megatron(std::shared_ptr<const StampedFile> file, const ArrayLayout& tokens) {
  constexpr int64_t kCounts = 18;
  constexpr int64_t kHeader = 34;
  const IntegerType type{8, true};
  const int64_t sequences = type.first(file->read(kCounts, 8));
  const int64_t documents = type.first(file->read(kCounts + 8, 8));
  const ArrayLayout offsets{type, kHeader + (4 * sequences), sequences};
  RecordIndex index(std::move(file), {type, offsets.end(), documents}, RecordKind::Text);
  index.sequences_ = {offsets, tokens};
  return index;
}

std::vector<int64_t> RecordIndex::read_ends(StampedFile::Reader& reader, int64_t first, int64_t count) const {
  std::vector<int64_t> ends(count);
  ends_.type.decode(reader.read(ends_.offset + (8 * first), 8 * count), ends);
  if (!std::ranges::is_sorted(ends)) refuse();
  if (!sequences_ || count == 0) return ends;

  const auto& [offsets, tokens] = *sequences_;
  const int64_t lowest = ends.front();
  if (lowest < 0 || ends.back() > offsets.size) refuse();
  std::vector<int64_t> bytes(std::min(ends.back() + 1, offsets.size) - lowest);
  offsets.type.decode(reader.read(offsets.offset + (8 * lowest), 8 * std::ssize(bytes)), bytes);
  const auto width = static_cast<int64_t>(tokens.type.width);
  for (int64_t& end : ends) end = end == offsets.size ? tokens.size : bytes[end - lowest] / width;
  return ends;
}

Span RecordIndex::span_of(int64_t record) const {
  StampedFile::Reader reader(*file_);
  if (record == 0) return {0, read_ends(reader, 0, 1).front()};
  const std::vector<int64_t> ends = read_ends(reader, record - 1, 2);
  return {ends[0], ends[1]};
}

std::vector<int64_t> RecordIndex::ends_within(Span span) const {
  if (ends_.size < 0 || ends_.size > (file_->size() - ends_.offset) / 8) refuse();
  StampedFile::Reader reader(*file_);
  const auto count_up_to = [&](int64_t position) {
    const auto records = std::views::iota(int64_t{0}, ends_.size);
    const auto is_reached = [&](int64_t record) { return read_ends(reader, record, 1).front() <= position; };
    return static_cast<int64_t>(std::ranges::partition_point(records, is_reached) - records.begin());
  };
  const int64_t first = count_up_to(span.begin);
  std::vector<int64_t> ends = read_ends(reader, first, std::max<int64_t>(count_up_to(span.end) - first, 0));
  const bool lie_within = ends.empty() || (ends.front() > span.begin && ends.back() <= span.end);
  if (!lie_within || !std::ranges::is_sorted(ends)) refuse();
  ends.erase(std::ranges::unique(ends).begin(), ends.end());
  return ends;
}

void RecordIndex::refuse() const {
  throw UsageError("'{}' is damaged where it lists the ends of its records; make the file again", path().string());
}

}  // namespace braid::data
