#include <braid/base/error.h>
#include <braid/data/npy.h>

#include <algorithm>
#include <charconv>
#include <string>
#include <utility>

namespace braid::data {
namespace {

template <size_t Width>
void decode_width(const IntegerArray& array, std::span<int64_t> values) {
  constexpr int kSpareBits = 64 - (8 * Width);
  for (size_t i = 0; i < values.size(); ++i) {
    uint64_t bits = 0;
    for (size_t byte = 0; byte < Width; ++byte) {
      bits =
          (bits << 8) | static_cast<uint8_t>(array.bytes[(i * Width) + (array.big_endian ? byte : Width - 1 - byte)]);
    }
    values[i] = array.is_signed ? static_cast<int64_t>(bits << kSpareBits) >> kSpareBits : static_cast<int64_t>(bits);
  }
}

/// In a Python dictionary without spaces, what stands between `"key":<open>` and the next `close`. Empty if absent.
std::string_view dictionary_entry(std::string_view dictionary, std::string_view key, char open, char close) {
  const std::string prefix = fmt::format("'{}':{}", key, open);
  const size_t found = dictionary.find(prefix);
  if (found == std::string_view::npos) return {};
  const std::string_view rest = dictionary.substr(found + prefix.size());
  return rest.substr(0, rest.find(close));
}

/// Removes the header from the front of `contents`, and returns its dictionary without spaces.
std::string take_npy_header(std::string_view& contents, std::string_view file) {
  // The magic, a major and a minor version, and the dictionary's length: 2 bytes in version 1, then 4.
  constexpr size_t kLengthAt = 8;
  constexpr int64_t kLongestHeader = 1 << 16;
  if (!contents.starts_with(kNpyMagic) || contents.size() < kLengthAt + 4) {
    throw UsageError("'{}' is not a .npy file; write one with numpy.save", file);
  }
  const size_t width = contents[kNpyMagic.size()] == 1 ? 2 : 4;
  int64_t length = 0;
  IntegerArray{contents.substr(kLengthAt, width), width}.decode({&length, 1});
  contents.remove_prefix(kLengthAt + width);
  if (length > kLongestHeader || std::cmp_greater(length, contents.size())) {
    throw UsageError("'{}' is damaged: its header claims {} bytes", file, length);
  }

  std::string dictionary(contents.substr(0, length));
  contents.remove_prefix(length);
  std::erase(dictionary, ' ');
  std::ranges::replace(dictionary, '"', '\'');
  return dictionary;
}

}  // namespace

IntegerArray IntegerArray::slice(int64_t start, int64_t count) const {
  return {bytes.substr(start * width, count * width), width, is_signed, big_endian};
}

void IntegerArray::decode(std::span<int64_t> values) const {
  if (width == 1) decode_width<1>(*this, values);
  if (width == 2) decode_width<2>(*this, values);
  if (width == 4) decode_width<4>(*this, values);
  if (width == 8) decode_width<8>(*this, values);
}

IntegerArray parse_npy(std::string_view contents, std::string_view file) {
  const std::string dictionary = take_npy_header(contents, file);

  const std::string_view type = dictionary_entry(dictionary, "descr", '\'', '\'');
  if (type.size() != 3 || type.find_first_of("<>|=") != 0 || type.find_first_of("iu") != 1 ||
      type.find_first_of("1248") != 2) {
    throw UsageError("'{}' has the dtype {:?}, but tokens are integers; save array.astype('int32')", file, type);
  }
  const IntegerArray array{contents, static_cast<size_t>(type[2] - '0'), type[1] == 'i', type[0] == '>'};

  const std::string_view shape = dictionary_entry(dictionary, "shape", '(', ')');
  int64_t count = 0;
  const auto [end, error] = std::from_chars(shape.begin(), shape.end(), count);
  if (error != std::errc() || count < 0 || std::string_view(end, shape.end()) != ",") {
    throw UsageError("'{}' has the shape ({}), but tokens have one dimension; save array.ravel()", file, shape);
  }
  if (count > array.size()) throw UsageError("'{}' is cut short: it holds {} of {} tokens", file, array.size(), count);
  return array.slice(0, count);
}

}  // namespace braid::data
