#pragma once

#include "support/checksum.h"

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid::detail {

inline constexpr const char* kManifestFile = "manifest.json";

/// A box has a checksum for each run of so many bytes, so a rank can verify the part that it reads.
inline constexpr int64_t kChecksumBytes = 4 << 20;

/// What a checkpoint holds, and where.
struct Manifest {
  struct File {
    int64_t bytes = 0;
    std::string header_checksum;
  };
  struct Box {
    std::string file;
    std::vector<int64_t> offsets;
    std::vector<int64_t> sizes;
    std::vector<std::string> checksums;
  };
  struct Tensor {
    at::ScalarType dtype = at::ScalarType::Undefined;  ///< Undefined if an undefined tensor was saved.
    std::vector<int64_t> shape;
    std::vector<Box> boxes;

    bool defined() const { return dtype != at::ScalarType::Undefined; }
  };

  std::map<std::string, File> files;
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> annotations;

  /// The manifest's text, which includes the format's version and a checksum of the text.
  std::string to_json() const;
  /// Throws a DamagedCheckpoint that names `file`, or a UsageError if it is of a later version.
  static Manifest from_json(std::string_view text, const std::filesystem::path& file);
  /// The manifest of the checkpoint `folder`. A missing one counts as damage too.
  static Manifest read(const std::filesystem::path& folder);
};

}  // namespace braid::detail
