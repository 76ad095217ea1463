#include "tokenizer/piece.h"

#include "tokenizer/unicode.h"

namespace braid::detail {

void EditedPiece::prepend(std::string_view prefix) {
  if (text_.empty() || continues_) return;
  text_.insert(0, prefix);
  if (leading_bytes_ > 0) leading_bytes_ += prefix.size();
}

// In `tokenizers`, the content stems from the last character of the match that it replaces.
void EditedPiece::replace(const Pattern& pattern, std::string_view content) {
  const Piece old = view();
  std::string text;
  size_t leading_bytes = 0;
  pattern.scan(old.text, [&](size_t start, size_t end, bool is_match) {
    const Piece part = old.slice(start, end);
    text += is_match ? content : part.text;
    if (!is_match) leading_bytes += part.leading_bytes;
    if (is_match && old.leading_bytes > 0 && end <= old.leading_bytes) leading_bytes += content.size();
  });
  text_ = std::move(text);
  leading_bytes_ = leading_bytes;
}

void EditedPiece::transform(const std::function<std::string(std::string_view)>& map) {
  if (leading_bytes_ > 0) leading_bytes_ = map(view().text.substr(0, leading_bytes_)).size();
  text_ = map(text_);
  // The first character may have been composed with the next.
  leading_bytes_ = std::min(leading_bytes_, text_.size());
  while (leading_bytes_ > 0 && is_inside_character(text_[leading_bytes_])) ++leading_bytes_;
}

}  // namespace braid::detail
