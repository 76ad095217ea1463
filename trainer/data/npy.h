#pragma once

#include "data/integers.h"

#include <string>
#include <string_view>

namespace braid::data {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// No header of a file of tokens is longer.
inline constexpr int64_t kLongestHeader = 1 << 14;

/// What an array is for. Tokens are integers, and a mask may also be of bool.
enum class ArrayRole : uint8_t { Tokens, Mask };

/// Finds the 1-D array in a NumPy .npy file of `file_size` bytes, from the file's first `kLongestHeader` bytes. Throws
/// a UsageError that names `file` if it holds anything else, or is cut short.
ArrayLayout parse_npy(std::string_view start, int64_t file_size, std::string_view file,
                      ArrayRole role = ArrayRole::Tokens);

/// The header of a .npy file of `size` integers of 1, 2 or 4 bytes. Its length is the same for every size.
std::string npy_header(size_t width, int64_t size);

}  // namespace braid::data
