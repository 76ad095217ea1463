#pragma once

#include "data/record_index.h"
#include "support/checksum.h"
#include "support/durable.h"
#include "support/unfinished.h"
#include "tokenizer/files.h"

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

namespace braid::data {

/// Whether `file` is one that a TokenWriter has finished.
bool has_trailer(const std::filesystem::path& file);

/// Writes a .npy file of tokens as they come, and a mask beside it if some are not to be trained on. Each ends with a
/// Trailer. Until `finish`, both have hidden names, and an older file stays whole.
class TokenWriter {
 public:
  /// The tokens get the narrowest type that holds `vocabulary` of them, and the files get `mode`, less the umask.
  /// Throws a UsageError if the tokens' place or the mask's is taken by a file that braid did not write.
  TokenWriter(std::filesystem::path path, int64_t vocabulary, mode_t mode);

  void append(std::span<const int32_t> tokens, bool trained_on = true);
  /// Says that a record ends with the last token so far.
  void end_record(RecordKind kind);
  int64_t size() const { return size_; }
  void finish(const TokenizerFiles& tokenizer);

 private:
  class Array {
   public:
    Array(std::filesystem::path path, const std::filesystem::path& partial, size_t width, mode_t mode);
    void append(std::string_view bytes);
    /// Appends the bytes that were appended to `other`.
    void append(Array& other);
    void finish(int64_t size);
    void publish();

   private:
    std::filesystem::path path_;
    detail::Unfinished partial_;
    detail::DurableFile file_;
    detail::Descriptor lock_;
    size_t width_;
    std::string buffer_;
  };

  void append_to_mask(int64_t count, bool trained_on);

  std::filesystem::path path_;
  size_t width_;
  mode_t mode_;
  Array tokens_;
  std::optional<Array> mask_;
  std::optional<Array> record_ends_;  // A file, so that memory does not grow. It ends up in the tokens' trailer.
  int64_t records_ = 0;
  RecordKind kind_ = RecordKind::Text;
  detail::Checksum mask_checksum_;
  std::string bytes_;
  int64_t size_ = 0;
};

}  // namespace braid::data
