#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace braid::data {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// Integers of one type that lie side by side in memory that somebody else owns. By default, bytes.
struct IntegerArray {
  std::string_view bytes;
  size_t width = 1;
  bool is_signed = false;
  bool big_endian = false;

  int64_t size() const { return static_cast<int64_t>(bytes.size() / width); }
  IntegerArray slice(int64_t start, int64_t count) const;
  /// Fills `values`, which has `size()` elements.
  void decode(std::span<int64_t> values) const;
};

/// The 1-D array of integers in the contents of a NumPy .npy file. Throws a UsageError that names `file` if it holds
/// anything else, or is cut short.
IntegerArray parse_npy(std::string_view contents, std::string_view file);

}  // namespace braid::data
