#include "data/integers.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

namespace braid::data {
namespace {

static_assert(std::endian::native == std::endian::little);

template <typename Visit>
void with_unsigned_type(size_t width, const Visit& visit) {
  if (width == 1) visit(uint8_t{});
  if (width == 2) visit(uint16_t{});
  if (width == 4) visit(uint32_t{});
  if (width == 8) visit(uint64_t{});
}

// Calls `visit(load)`, where `load(i)` gives the bits of integer i as an unsigned number of the type's width. The loop
// in `visit` is thus compiled once for each type, which lets the compiler vectorise it.
template <typename Visit>
void with_loader(const IntegerType& type, std::string_view bytes, const Visit& visit) {
  with_unsigned_type(type.width, [&]<typename Bits>(Bits) {
    const auto load = [start = bytes.begin()](size_t i) {
      Bits bits = 0;
      std::memcpy(&bits, &start[i * sizeof(Bits)], sizeof(Bits));
      return bits;
    };
    const auto load_reversed = [load](size_t i) {
      auto digits = std::bit_cast<std::array<char, sizeof(Bits)>>(load(i));
      std::ranges::reverse(digits);
      return std::bit_cast<Bits>(digits);
    };
    type.big_endian ? visit(load_reversed) : visit(load);
  });
}

}  // namespace

void IntegerType::decode(std::string_view bytes, std::span<int64_t> values) const {
  const size_t spare_bits = is_signed ? 64 - (8 * width) : 0;
  with_loader(*this, bytes, [&](auto load) {
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<int64_t>(uint64_t{load(i)} << spare_bits) >> spare_bits;
  });
}

int64_t IntegerType::first(std::string_view bytes) const {
  int64_t value = 0;
  decode(bytes, {&value, 1});
  return value;
}

uint64_t IntegerType::largest(std::string_view bytes) const {
  uint64_t result = 0;
  with_loader(*this, bytes, [&result, count = bytes.size() / width](auto load) {
    // With one running maximum, compilers widen it to 64 bits and take only a few integers at a time.
    std::array<decltype(load(0)), 32> lanes{};
    size_t i = 0;
    for (; i + lanes.size() <= count; i += lanes.size()) {
      for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] = std::max(lanes[lane], load(i + lane));
    }
    for (; i < count; ++i) lanes[0] = std::max(lanes[0], load(i));
    result = std::ranges::max(lanes);
  });
  return is_signed && (result >> ((8 * width) - 1)) != 0 ? UINT64_MAX : result;
}

void IntegerType::append_as(size_t new_width, std::string_view bytes, std::string& output) const {
  if (new_width == width && !big_endian) {
    output += bytes;
    return;
  }
  const size_t count = bytes.size() / width;
  output.resize(output.size() + (count * new_width));
  char* const first = output.data() + output.size() - (count * new_width);
  with_unsigned_type(new_width, [&]<typename Bits>(Bits) {
    with_loader(*this, bytes, [first, count](auto load) {
      char* const target = first;  // The stores could alias a capture, but not a local.
      for (size_t i = 0, end = count; i < end; ++i) {
        const auto bits = static_cast<Bits>(load(i));
        std::memcpy(target + (i * sizeof(Bits)), &bits, sizeof(Bits));
      }
    });
  });
}

size_t width_of(uint64_t value) { return std::bit_ceil<size_t>((std::bit_width(value) + 7) / 8); }

}  // namespace braid::data
