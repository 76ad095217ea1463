#pragma once

#include <braid/base/mapped_file.h>
#include <braid/data/npy.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

namespace braid::data {

/// A corpus as one sequence of tokens. Copies share the data.
class Tokens {
 public:
  /// Joins files in the given order: either 1-D .npy arrays of integers, which are mapped into memory, or text, whose
  /// tokens are the bytes of its UTF-8 with "\n" line ends. A folder stands for the files below it in order of name,
  /// less those that are hidden or binary. Throws a UsageError that names a file that is missing or unfit.
  Tokens(const std::vector<std::filesystem::path>& paths, int64_t vocabulary);

  int64_t size() const { return parts_.back().end; }
  size_t files() const { return parts_.size(); }
  bool is_text() const { return parts_.front().mapping == nullptr; }

  /// Fills `tokens` with those from `start` on, which must exist. Throws a UsageError with the file and position of a
  /// token outside the vocabulary.
  void read(int64_t start, std::span<int64_t> tokens) const;

  /// Reads the first `most` tokens, or all if there are fewer, to find a bad one early.
  void check(int64_t most) const;

 private:
  /// One file. `array` lies in `mapping` or in `text`.
  struct Part {
    std::filesystem::path path;
    std::shared_ptr<const detail::MappedFile> mapping;
    std::shared_ptr<const std::string> text;
    IntegerArray array;
    int64_t end = 0;

    int64_t begin() const { return end - array.size(); }
  };

  /// Returns false, and adds nothing, for a binary file.
  bool add(const std::filesystem::path& path);

  std::vector<Part> parts_;
  int64_t vocabulary_;
};

}  // namespace braid::data
