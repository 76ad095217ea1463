#pragma once

namespace braid {

/// CMakeLists.txt reads it from here.
inline constexpr const char* kVersion = "0.2.0";

}  // namespace braid
