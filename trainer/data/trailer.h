#pragma once

#include "data/stamped_file.h"
#include "tokenizer/files.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace braid::data {

/// What `prepare` records after the array in a .npy file of tokens, or in its mask. NumPy ignores these bytes, and a
/// copy of the file keeps them. They are a line end, the line "braid trailer 1", one line of JSON, and then the texts
/// of the tokenizer's files, which are read only on demand.
class Trailer {
 public:
  /// The bytes to append to an array. `mask` is the checksum of the mask's values, or empty if there is no mask.
  static std::string format(const std::string& mask, const TokenizerFiles& tokenizer);

  /// The trailer that begins at `offset`, if one does. Throws a UsageError that names the file if it is damaged.
  static std::optional<Trailer> read(const StampedFile& file, int64_t offset);

  /// Equal in a file of tokens and the mask that was written with it. Empty if no mask was.
  const std::string& mask() const { return mask_; }
  /// Equal for tokenizers with the same files. Empty if no tokenizer is recorded.
  const std::string& tokenizer_checksum() const { return tokenizer_checksum_; }
  TokenizerFiles tokenizer(const StampedFile& file) const;

 private:
  std::string mask_;
  std::string tokenizer_checksum_;
  std::vector<std::pair<std::string, int64_t>> sizes_;  // The sizes of the tokenizer's files, by name.
  int64_t texts_offset_ = 0;
};

}  // namespace braid::data
