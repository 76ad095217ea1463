#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace braid::data {

/// How a file stores integers. Each function takes the bytes of integers of this type that lie side by side.
struct IntegerType {
  size_t width = 1;
  bool is_signed = false;
  bool big_endian = false;

  /// Fills `values` with the first integers of `bytes`.
  void decode(std::string_view bytes, std::span<int64_t> values) const;
  /// The first integer of `bytes`.
  int64_t first(std::string_view bytes) const;
  /// The largest integer, or UINT64_MAX if one is negative.
  uint64_t largest(std::string_view bytes) const;
  /// Appends the integers to `output`, little-endian, in `new_width` bytes each. None may be negative or need more.
  void append_as(size_t new_width, std::string_view bytes, std::string& output) const;
};

/// The least of 1, 2, 4 and 8 bytes that holds `value`.
size_t width_of(uint64_t value);

/// Where a file holds an array of integers.
struct ArrayLayout {
  IntegerType type;
  int64_t offset = 0;  ///< In bytes.
  int64_t size = 0;    ///< In integers.

  int64_t end() const { return offset + (size * static_cast<int64_t>(type.width)); }
};

}  // namespace braid::data
