#pragma once

/// \file
/// The library's version.

namespace braid {

/// The version, as "major.minor.patch". CMakeLists.txt reads it from this line.
inline constexpr const char* kVersion = "0.2.0";

}  // namespace braid
