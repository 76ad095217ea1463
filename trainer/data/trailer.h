#pragma once

#include "data/record_index.h"
#include "data/stamped_file.h"
#include "tokenizer/files.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace braid::data {

/// What `prepare` records after the array in a .npy file of tokens, or in its mask. NumPy ignores these bytes, and a
/// copy of the file keeps them. They are a line end, the line "braid trailer 1", one line of JSON, the texts
/// of the tokenizer's files, and the number of tokens after each record, in 8 bytes, little-endian. The last two parts
/// are read only on demand.
class Trailer {
 public:
  /// The bytes to append to an array, which the ends of so many `records` must follow. `mask` is the checksum of the
  /// mask's values, or empty if there is no mask.
  static std::string format(const std::string& mask, const TokenizerFiles& tokenizer, int64_t records = 0,
                            RecordKind kind = RecordKind::Text);

  /// The trailer that begins at `offset`, if one does. Throws a UsageError that names the file if it is damaged.
  static std::optional<Trailer> read(const StampedFile& file, int64_t offset);

  /// Equal in a file of tokens and the mask that was written with it. Empty if no mask was.
  const std::string& mask() const { return mask_; }
  /// Equal for tokenizers with the same files. Empty if no tokenizer is recorded.
  const std::string& tokenizer_checksum() const { return tokenizer_checksum_; }
  TokenizerFiles tokenizer(const StampedFile& file) const;
  /// Nothing if no records are listed.
  std::optional<RecordIndex> records(std::shared_ptr<const StampedFile> file) const;

 private:
  std::string mask_;
  std::string tokenizer_checksum_;
  std::vector<std::pair<std::string, int64_t>> sizes_;  // The sizes of the tokenizer's files, by name.
  int64_t texts_offset_ = 0;
  int64_t records_ = 0;
  RecordKind kind_ = RecordKind::Text;
};

}  // namespace braid::data
