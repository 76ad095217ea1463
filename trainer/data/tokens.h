#pragma once

#include "data/inputs.h"
#include "data/record_index.h"
#include "tokenizer/files.h"

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace braid::data {

/// A corpus as one sequence of tokens, which are read from their files as they are needed. No file is held open. Copies
/// are cheap, and any thread may read. Each call that reads throws an Error that names a file that has been
/// overwritten, truncated, replaced or removed since the constructor saw it.
class Tokens {
 public:
  /// Joins files in the given order: 1-D .npy arrays of integers, or .bin files of llm.c, nanoGPT or Megatron, each
  /// with its mask if it has one. Throws a UsageError that names a file that is missing or unfit.
  Tokens(const std::vector<std::filesystem::path>& files, int64_t vocabulary, Rules rules = Rules::Current);

  int64_t size() const;
  /// The number of tokens after each file.
  std::vector<int64_t> ends() const;
  /// Every file that the sequence depends on: tokens, masks and Megatron's indices.
  std::vector<std::filesystem::path> files() const;
  /// The tokenizer that `prepare` recorded in the files. Empty if no file has a record. Throws a UsageError if two
  /// files were made by tokenizers that give different tokens.
  TokenizerFiles tokenizer() const;

  /// Fills `tokens` with those from `start` on, which must exist. Throws a UsageError with the file and position of a
  /// token outside the vocabulary.
  void read(int64_t start, std::span<int64_t> tokens) const;
  /// Fills `mask` with 1 for each token from `start` on that is trained on, and with 0 for the others.
  void read_mask(int64_t start, std::span<int64_t> mask) const;

  bool has_mask() const;
  /// What `prepare` made the files from. Other files count as text.
  RecordKind record_kind() const;
  /// The first file that does not say where its records end, as those of `prepare` and Megatron do.
  std::optional<std::filesystem::path> file_without_index() const;
  /// The positions after `span.begin`, and up to `span.end`, at which a record ends. In a file without an index, a
  /// record ends after each `separator`.
  std::vector<int64_t> record_ends(Span span, std::optional<int32_t> separator) const;

  struct Digest {
    /// Depends on the values of the tokens and of the mask alone, and not on their type, format or division into files.
    ///
    /// Checkpoints hold this checksum, so its definition never changes. It is `detail::checksum` of the following bytes
    /// for each block of 65,536 tokens in turn, of which the last may be shorter:
    ///  1. one byte, W: the least of 1, 2, 4 and 8 bytes that holds the block's largest token;
    ///  2. each token in W bytes, little-endian;
    ///  3. the byte 0 if all of the block is trained on; otherwise the byte 1, and then each token's mask as a byte.
    std::string checksum;
    int64_t largest = 0;  ///< The largest token.
  };
  /// Reads everything once, shows its progress, and throws what `read` and `read_mask` would throw.
  Digest digest() const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace braid::data
