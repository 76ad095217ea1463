#include "config/hub_name.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string_view>

namespace braid::train {

bool is_hub_name(const std::string& text) {
  const auto is_alphanumeric = [](char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0; };
  const auto is_allowed = [&](char letter) {
    return is_alphanumeric(letter) || std::string_view("-_./").find(letter) != std::string_view::npos;
  };
  const auto is_file_type = [&](const char* ending) { return text.ends_with(ending); };
  return !text.empty() && text.find("--") == std::string::npos && text.find("..") == std::string::npos &&
         std::ranges::none_of(std::array{".json", ".model", ".safetensors", ".toml"}, is_file_type) &&
         is_alphanumeric(text.front()) && is_alphanumeric(text.back()) && std::ranges::count(text, '/') <= 1 &&
         std::ranges::all_of(text, is_allowed);
}

}  // namespace braid::train
