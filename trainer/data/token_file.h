#pragma once

#include "data/inputs.h"
#include "data/npy.h"
#include "data/stamped_file.h"
#include "data/trailer.h"

#include <memory>
#include <optional>

namespace braid::data {

/// An array of integers in a file.
struct StoredArray {
  std::shared_ptr<const StampedFile> file;
  ArrayLayout layout;
  std::optional<Trailer> trailer;

  /// The bytes of `count` integers from `position` on. `reader` reads this array's file.
  std::string_view read(StampedFile::Reader& reader, int64_t position, int64_t count) const;
};

/// A file of tokens in any of the formats that braid reads, with the files that belong to it. Those lie beside it or,
/// if it is a symbolic link, beside its target.
struct TokenFile {
  /// Throws a UsageError that names a file that is unfit, or a mask that is missing or belongs to other tokens.
  /// `sampled_bytes` is for each StampedFile.
  TokenFile(const std::filesystem::path& path, Rules rules, int64_t sampled_bytes);

  StoredArray tokens;
  std::optional<StoredArray> mask;
  std::optional<RecordIndex> records;  ///< From the trailer, or from Megatron's index.
};

}  // namespace braid::data
