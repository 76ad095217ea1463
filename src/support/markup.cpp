#include "support/markup.h"

#include <fmt/format.h>

namespace braid::detail {

std::string markup_text(std::string_view text) {
  const std::string quoted = fmt::format("{:?}", text);
  std::string escaped;
  for (size_t i = 1; i + 1 < quoted.size(); ++i) {
    char letter = quoted[i];
    if (letter == '\\' && std::string_view("\\\"n").find(quoted[i + 1]) != std::string_view::npos) {
      letter = quoted[++i] == 'n' ? '\n' : quoted[i];
    }
    const bool special = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    escaped += special ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return escaped;
}

}  // namespace braid::detail
