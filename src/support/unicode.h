#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace braid::detail {

struct Character {
  int32_t code = -1;  ///< The Unicode code point, or -1 if there is no character.
  size_t bytes = 0;   ///< The length of the character in UTF-8, or 0 if there is no character.
};

/// The character that `text` begins with. There is none if `text` is empty or does not begin with valid UTF-8.
Character first_character(std::string_view text);

/// The byte-order mark in UTF-8.
inline constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";

/// Whether `bytes` begin with the byte-order mark of UTF-16, in either byte order.
bool has_utf16_mark(std::string_view bytes);

/// Turns the bytes of a text file into UTF-8, a block at a time. Every reader of text uses this class.
///
/// Only a byte-order mark decides the encoding, and the mark is dropped. UTF-16 is converted, and half of a surrogate
/// pair becomes a byte that is not valid UTF-8. Any other bytes stay as they are. The checksums of stored runs
/// depend on these rules.
class TextDecoder {
 public:
  /// Appends the text of the next block to `text`. A character that the block cuts waits for the next block, unless
  /// the block `is_last`.
  void decode(std::string_view block, bool is_last, std::string& text);

  /// After the last block: whether the file was UTF-16 that ends within a character.
  bool is_cut_short() const { return cut_short_; }

 private:
  struct Conversion;

  std::optional<std::string> start_ = "";  // The first bytes, until there are enough to tell the mark.
  std::shared_ptr<Conversion> conversion_;
  bool cut_short_ = false;
};

/// What a `TextDecoder` makes of a whole file.
std::string decode_text(std::string_view bytes);

}  // namespace braid::detail
