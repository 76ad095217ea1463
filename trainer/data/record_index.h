#pragma once

#include "data/integers.h"
#include "data/stamped_file.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace braid::data {

/// What a record is. Records of several kinds together count as the last of those kinds in this list.
enum class RecordKind : uint8_t { Text, Pair, Chat };

/// The tokens from position `begin` up to position `end`.
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Span&) const = default;
};

/// Where the records of a file of tokens end. The index stays in its file, and any thread may read it.
class RecordIndex {
 public:
  /// The index that `prepare` writes: `ends` is the number of tokens after each record.
  RecordIndex(std::shared_ptr<const StampedFile> file, ArrayLayout ends, RecordKind kind);
  /// The documents of Megatron's .idx file, which `parse_megatron` has accepted and found `tokens` in.
  static RecordIndex of_megatron(std::shared_ptr<const StampedFile> file, const ArrayLayout& tokens);

  RecordKind kind() const { return kind_; }
  const std::filesystem::path& path() const { return file_->path(); }

  int64_t size() const { return ends_.size; }
  /// The tokens of a record, in an index that `prepare` wrote.
  Span span_of(int64_t record) const;
  /// The positions after `span.begin`, and up to `span.end`, at which a record ends, in ascending order. Throws a
  /// UsageError that names the file if the index is damaged.
  std::vector<int64_t> ends_within(Span span) const;

 private:
  std::vector<int64_t> read_ends(StampedFile::Reader& reader, int64_t first, int64_t count) const;
  [[noreturn]] void refuse() const;

  /// Megatron lists the sequence that each document ends before, and the byte at which each sequence begins.
  struct Sequences {
    ArrayLayout offsets;
    ArrayLayout tokens;
  };

  std::shared_ptr<const StampedFile> file_;
  ArrayLayout ends_;
  RecordKind kind_;
  std::optional<Sequences> sequences_;
};

}  // namespace braid::data
