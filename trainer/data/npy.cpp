#include "data/npy.h"

#include <braid/error.h>

#include <algorithm>
#include <charconv>
#include <utility>

namespace braid::data {
namespace {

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
  if (!contents.starts_with(kNpyMagic) || contents.size() < kLengthAt + 4) {
    throw UsageError("'{}' is not a .npy file; write one with numpy.save", file);
  }
  const IntegerType length_type{contents[kNpyMagic.size()] == 1 ? 2U : 4U};
  const int64_t length = length_type.first(contents.substr(kLengthAt));
  contents.remove_prefix(kLengthAt + length_type.width);
  if (std::cmp_greater(length, contents.size())) {
    throw UsageError("'{}' is damaged: its header claims {} bytes", file, length);
  }

  std::string dictionary(contents.substr(0, length));
  contents.remove_prefix(length);
  std::erase(dictionary, ' ');
  std::ranges::replace(dictionary, '"', '\'');
  return dictionary;
}

}  // namespace

ArrayLayout parse_npy(std::string_view start, int64_t file_size, std::string_view file, ArrayRole role) {
  std::string_view rest = start;
  const std::string dictionary = take_npy_header(rest, file);
  const bool is_mask = role == ArrayRole::Mask;

  std::string_view type = dictionary_entry(dictionary, "descr", '\'', '\'');
  if (is_mask && type == "|b1") type = "|u1";
  if (type.size() != 3 || type.find_first_of("<>|=") != 0 || type.find_first_of("iu") != 1 ||
      type.find_first_of("1248") != 2) {
    throw UsageError("'{}' has the dtype {:?}, but {}; save array.astype('{}')", file, type,
                     is_mask ? "a mask is of bool or integers" : "tokens are integers", is_mask ? "bool" : "int32");
  }
  ArrayLayout layout{{static_cast<size_t>(type[2] - '0'), type[1] == 'i', type[0] == '>'},
                     std::ssize(start) - std::ssize(rest)};

  const std::string_view shape = dictionary_entry(dictionary, "shape", '(', ')');
  const auto [end, error] = std::from_chars(shape.begin(), shape.end(), layout.size);
  if (error != std::errc() || layout.size < 0 || std::string_view(end, shape.end()) != ",") {
    throw UsageError("'{}' has the shape ({}), but needs one dimension; save array.ravel()", file, shape);
  }
  const int64_t held = (file_size - layout.offset) / static_cast<int64_t>(layout.type.width);
  if (layout.size > held) throw UsageError("'{}' is cut short: it holds {} of {} values", file, held, layout.size);
  return layout;
}

std::string npy_header(size_t width, int64_t size) {
  constexpr size_t kText = 118;
  const std::string_view type = width == 1 ? "|u1" : width == 2 ? "<u2" : "<i4";
  const std::string text = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({},), }}", type, size);
  return std::string(kNpyMagic) + std::string{'\1', '\0', static_cast<char>(kText), '\0'} +
         fmt::format("{:{}}\n", text, kText - 1);
}

}  // namespace braid::data
