#pragma once

#include "support/unicode.h"

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <string_view>

namespace braid::data {

/// Whether a file that begins with `start` is in gzip.
bool is_gzip(std::string_view start);
/// Whether a file that begins with `start` is in zstd, and begins with a skippable frame, as pzstd's files do.
bool is_skippable_zstd(std::string_view start);
/// Whether a file that begins with `start` is in zstd.
bool is_zstd(std::string_view start);

/// The text of a file, a block at a time. Gzip and zstd are undone, UTF-16 that begins with its mark becomes UTF-8, and
/// a byte-order mark is dropped. Every other byte stays as it is.
class TextStream {
 public:
  /// Each call throws a UsageError that names the file if it cannot be read, is damaged or is cut short.
  explicit TextStream(const std::filesystem::path& path, size_t block = 1 << 20);
  TextStream(const TextStream&) = delete;
  TextStream& operator=(const TextStream&) = delete;
  ~TextStream();

  /// Appends some more of the text. Returns false, and appends nothing, at the end.
  bool read(std::string& text);

  /// How much of the file has been read.
  int64_t position() const { return position_; }

  class Decompressor;

 private:
  bool read_raw();
  bool read_bytes(std::string& bytes);

  std::filesystem::path path_;
  size_t block_;
  std::ifstream file_;
  int64_t position_ = 0;
  std::string raw_;
  std::string_view unused_;  // The part of `raw_` that has not been taken yet.
  std::unique_ptr<Decompressor> decompressor_;
  std::string bytes_;  // The last block, decompressed.
  detail::TextDecoder decoder_;
};

}  // namespace braid::data
