#pragma once

#include "data/prepare.h"
#include "data/tokens.h"
#include "support/files.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/temp_folder.h"

namespace braid::data {

/// The contents of a .npy file.
inline std::string npy(std::string_view type, std::string_view shape, const std::string& bytes) {
  const std::string header = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}), }}\n", type, shape);
  return std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' + header + bytes;
}

/// `values` as little-endian integers of `width` bytes.
inline std::string packed(size_t width, const std::vector<int64_t>& values) {
  std::string bytes;
  for (const int64_t value : values) {
    for (size_t byte = 0; byte < width; ++byte) bytes += static_cast<char>(value >> (8 * byte));
  }
  return bytes;
}

inline std::vector<int64_t> values_of(const Tokens& tokens) {
  std::vector<int64_t> values(tokens.size());
  tokens.read(0, values);
  return values;
}

inline std::vector<int64_t> mask_of(const Tokens& tokens) {
  std::vector<int64_t> mask(tokens.size());
  tokens.read_mask(0, mask);
  return mask;
}

inline std::string text_of(const Tokens& tokens) {
  const std::vector<int64_t> values = values_of(tokens);
  return {values.begin(), values.end()};
}

/// A folder in which to make files and turn them into bytes as tokens.
class Data : public ::testing::Test {
 protected:
  std::filesystem::path file(const std::string& name, std::string_view contents) const {
    create_directories((folder / name).parent_path());
    detail::write_file(folder / name, contents);
    return folder / name;
  }
  Prepared prepare_bytes(const std::vector<std::filesystem::path>& paths, const std::string& output,
                         const PrepareOptions& options = {}) const {
    return prepare(find_inputs(paths, {.rules = options.rules}).inputs, Tokenizer(byte_tokenizer_files()), options,
                   folder / output);
  }
  Tokens bytes_of(const std::vector<std::filesystem::path>& paths, const PrepareOptions& options = {}) const {
    prepare_bytes(paths, ".tokens.npy", options);
    return {{folder / ".tokens.npy"}, 256};
  }
  Tokens text(std::string_view contents) const { return bytes_of({file("text", contents)}); }

  test::TempFolder folder;
};

}  // namespace braid::data
