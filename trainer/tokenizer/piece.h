#pragma once

#include "tokenizer/pattern.h"

#include <algorithm>
#include <functional>
#include <string>
#include <string_view>

namespace braid::detail {

/// Some of a document's text on its way through a tokenizer's steps, with what they need to know of its place.
struct Piece {
  std::string_view text;
  /// How many of its bytes stem from the document's first character. Metaspace's scheme "first" prepends only to a
  /// piece that has any.
  size_t leading_bytes = 0;
  /// Whether it is the rest of a piece that an earlier part of the document began. No step prepends to such a piece.
  bool continues = false;

  Piece slice(size_t start, size_t end) const {
    return {text.substr(start, end - start), std::clamp(leading_bytes, start, end) - start, continues && start == 0};
  }
};

using PieceSink = std::function<void(const Piece&)>;

/// A copy of a piece, whose text can be changed.
class EditedPiece {
 public:
  explicit EditedPiece(const Piece& piece)
      : text_(piece.text), leading_bytes_(piece.leading_bytes), continues_(piece.continues) {}

  Piece view() const { return {text_, leading_bytes_, continues_}; }

  /// Does nothing to a piece that is empty or continues another.
  void prepend(std::string_view prefix);
  void replace(const Pattern& pattern, std::string_view content);
  /// Replaces the text by `map` of it. The image of a text's start must be about the start of its image.
  void transform(const std::function<std::string(std::string_view)>& map);

 private:
  std::string text_;
  size_t leading_bytes_;
  bool continues_;
};

}  // namespace braid::detail
