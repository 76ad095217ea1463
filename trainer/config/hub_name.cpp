#include "config/hub_name.h"

#include <algorithm>
#include <cctype>
#include <string_view>

namespace braid::train {

bool is_hub_name(const std::string& text) {
  const auto is_alphanumeric = [](char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0; };
  const auto is_allowed = [&](char letter) {
    return is_alphanumeric(letter) || std::string_view("-_./").find(letter) != std::string_view::npos;
  };
  return !text.empty() && is_alphanumeric(text.front()) && is_alphanumeric(text.back()) &&
         std::ranges::count(text, '/') <= 1 && std::ranges::all_of(text, is_allowed);
}

}  // namespace braid::train
