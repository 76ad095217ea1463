#pragma once

#include <braid/base/mapped_file.h>
#include <braid/data/npy.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

namespace braid::data {

/// A corpus as one sequence of tokens, mapped into memory. Copies share the data.
class Tokens {
 public:
  /// Joins files in the given order: 1-D .npy arrays of integers, each with its mask if it has one, or .bin files of
  /// llm.c or nanoGPT. Throws a UsageError that names a file that is missing or unfit.
  Tokens(const std::vector<std::filesystem::path>& files, int64_t vocabulary);

  int64_t size() const { return parts_.back().end; }

  /// Fills `tokens` with those from `start` on, which must exist. Throws a UsageError with the file and position of a
  /// token outside the vocabulary.
  void read(int64_t start, std::span<int64_t> tokens) const;
  /// Likewise 0 for each token that is not to be learnt, and otherwise 1.
  void read_mask(int64_t start, std::span<int64_t> mask) const;

  /// Reads the first `most` tokens, or all if there are fewer, to find a bad one early.
  void check(int64_t most) const;

 private:
  struct Mapped {
    std::shared_ptr<const detail::MappedFile> file;
    IntegerArray array;

    void read(int64_t start, std::span<int64_t> values) const;
  };
  struct Part {
    std::filesystem::path path;
    Mapped tokens;
    Mapped mask;
    int64_t end = 0;
  };

  /// Calls `visit(part, its position, the values there)` for each part that `values`, from `start` on, lie in.
  template <typename Visit>
  void for_parts(int64_t start, std::span<int64_t> values, const Visit& visit) const;

  std::vector<Part> parts_;
  int64_t vocabulary_;
};

}  // namespace braid::data
