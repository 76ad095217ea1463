#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace braid::detail {

/// Returns "1 layer" or "3 layers". `plural` is the ending of the noun's plural.
inline std::string counted(int64_t count, std::string_view noun, std::string_view plural = "s") {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : plural);
}

}  // namespace braid::detail
