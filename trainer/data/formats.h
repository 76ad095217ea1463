#pragma once

#include "data/inputs.h"

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace braid::data {

inline constexpr std::string_view kMaskEnding = ".mask.npy";
inline constexpr std::string_view kGiveData =
    "give text; records in JSON, Parquet, Arrow, CSV or TSV; or tokens in a 1-D .npy or a .bin file";

/// What a file holds, as its name and its first bytes show.
struct Format {
  /// What a file that braid cannot read means for the folder that holds it.
  enum class Role : uint8_t {
    Other,      ///< The file is not data: a picture, a program.
    Container,  ///< The file may be the data, or anything else: an archive, a database.
    Data,       ///< The file is data, so the folder cannot be used without it.
    Companion,  ///< The file belongs to a file of tokens: a mask, an index.
  };

  std::optional<Input::Kind> kind;  ///< Nothing if braid cannot read the file. The other members then say why.
  Role role = Role::Other;
  std::string_view name;    ///< Completes "the file is …".
  std::string_view advice;  ///< What to do about it.
};

/// Throws a UsageError that names the file if it is not a regular file that can be read.
Format format_of(const std::filesystem::path& file, Rules rules);

/// The `Format::name` of a file that begins with `start`, if it is compressed or has the signature of a format other
/// than text and tokens. Otherwise empty.
std::string_view name_of_format(std::string_view start);

/// The extension in lower case, after that of a compression is removed: ".jsonl" for "a.JSONL.gz".
std::string content_extension(const std::filesystem::path& file);

/// The first few kilobytes of a file, as they are.
std::string first_bytes(const std::filesystem::path& file);
/// The first few kilobytes of what a TextStream gives.
std::string first_text(const std::filesystem::path& file);
/// The first `size` bytes of what a TextStream gives.
std::string start_of_text(const std::filesystem::path& file, size_t size);

}  // namespace braid::data
