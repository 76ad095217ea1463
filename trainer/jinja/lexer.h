#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace braid::jinja {

struct Token {
  enum class Kind : uint8_t {
    Data,  ///< Text outside the tags.
    BeginOutput,
    BeginStatement,
    EndTag,
    Name,
    String,  ///< Its text is without quotes and escapes.
    Number,
    Symbol,
    End
  };

  Kind kind = Kind::End;
  std::string text;
  int line = 0;
};

/// The tokens of a template, up to an `End`. White space is trimmed as under Jinja's trim_blocks and lstrip_blocks.
/// Throws a UsageError that begins with the line.
std::vector<Token> tokenize(std::string_view source);

}  // namespace braid::jinja
