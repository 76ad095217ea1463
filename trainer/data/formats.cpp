#include "data/formats.h"

#include "data/npy.h"
#include "data/stream.h"
#include "data/table_reader.h"
#include "support/choices.h"
#include "support/descriptor.h"
#include "support/unicode.h"

#include <algorithm>
#include <array>
#include <fstream>

namespace braid::data {
namespace {

using namespace std::string_view_literals;
using Role = Format::Role;

constexpr size_t kSniffedBytes = 8192;

constexpr std::string_view kConvertTable = "convert it to Parquet or JSON Lines";
constexpr std::string_view kSaveAsCsv = "save the sheet as CSV UTF-8";
constexpr std::string_view kBuildWithArrow =
    "this braid was built without Apache Arrow, so convert the file to JSON Lines, or build braid with Arrow as "
    "docs/building.md describes";
constexpr std::string_view kRecompress = "decompress it, or compress it with gzip or zstd";
constexpr std::string_view kUnpack = "unpack it";
constexpr std::string_view kSaveAsUtf8 = "convert it to UTF-8, for instance with iconv";
constexpr std::string_view kGiveTokens = "give the file of tokens that it belongs to";

/// A format that is not text. A file has it if it has `magic` at `offset`, or else if it has `extension`.
struct Signature {
  std::string_view magic;
  std::string_view extension;
  Role role;
  std::string_view name;
  std::string_view advice;
  size_t offset = 0;
  std::optional<Input::Kind> kind;  ///< Set if Apache Arrow reads the format.
};

constexpr auto kSignatures = std::to_array<Signature>({
    {"version https://git-lfs.github.com/spec/", "", Role::Data, "a Git LFS pointer", "fetch it with `git lfs pull`"},
    {"PAR1\x15", ".parquet", Role::Data, "a Parquet file", kBuildWithArrow, 0, Input::Kind::Parquet},
    {"ARROW1\0\0"sv, ".feather", Role::Data, "an Arrow file", kBuildWithArrow, 0, Input::Kind::Arrow},
    {"", ".arrow", Role::Data, "an Arrow file", kBuildWithArrow, 0, Input::Kind::Arrow},
    {"", ".arrows", Role::Data, "an Arrow file", kBuildWithArrow, 0, Input::Kind::Arrow},
    {"", ".ipc", Role::Data, "an Arrow file", kBuildWithArrow, 0, Input::Kind::Arrow},
    {"FEA1\0"sv, "", Role::Data, "a Feather file of version 1", kConvertTable},
    {"Obj\1", ".avro", Role::Data, "an Avro file", kConvertTable},
    {"", ".orc", Role::Data, "an ORC file", kConvertTable},
    {"", ".tfrecord", Role::Data, "a TFRecord file", kConvertTable},
    {"\xFD\x37zXZ\0"sv, "", Role::Data, "compressed with xz", kRecompress},
    {"1AY&SY", "", Role::Data, "compressed with bzip2", kRecompress, 4},
    {"\x04\x22\x4D\x18", "", Role::Data, "compressed with lz4", kRecompress},
    {"", ".lzma", Role::Data, "compressed with lzma", kRecompress},
    {"\xFF\xFE\0\0"sv, "", Role::Data, "UTF-32 text", kSaveAsUtf8},
    {"\0\0\xFE\xFF"sv, "", Role::Data, "UTF-32 text", kSaveAsUtf8},
    {"PK\3\4", "", Role::Container, "a zip archive, as .npz, .xlsx and torch.save's files also are", kGiveData},
    {"\xD0\xCF\x11\xE0", "", Role::Container, "an Office file, such as an .xls workbook", kSaveAsCsv},
    {"ustar\0"sv, "", Role::Container, "a tar archive", kUnpack, 257},
    {"ustar  \0"sv, "", Role::Container, "a tar archive", kUnpack, 257},
    {"7z\xBC\xAF\x27\x1C", "", Role::Container, "a 7z archive", kUnpack},
    {"Rar!\x1A\x07", "", Role::Container, "a RAR archive", kUnpack},
    {"\x89HDF\r\n", "", Role::Container, "an HDF5 file", kGiveData},
    {"SQLite format 3\0"sv, "", Role::Container, "an SQLite database", kGiveData},
    {"%PDF-", "", Role::Other, "a PDF file", "extract its text"},
    {"MMIDIDX\0\0"sv, "", Role::Companion, "Megatron's index of a .bin file", kGiveTokens},
    {"TNTIDX\0\0"sv, "", Role::Companion, "fairseq's index of a .bin file", kGiveTokens},
});

const Signature* find_signature(std::string_view start, std::string_view extension = "") {
  auto found = std::ranges::find_if(kSignatures, [start](const Signature& signature) {
    return !signature.magic.empty() &&
           start.substr(std::min(signature.offset, start.size())).starts_with(signature.magic);
  });
  if (found == kSignatures.end() && !extension.empty())
    found = std::ranges::find(kSignatures, extension, &Signature::extension);
  return found == kSignatures.end() ? nullptr : &*found;
}

/// Whether the text begins with ASCII characters that each have a zero byte on the same side.
bool is_unmarked_utf16(std::string_view start) {
  constexpr size_t kLookedAt = 16;
  if (start.size() < kLookedAt) return false;
  const size_t zero = start[0] == '\0' ? 0 : 1;
  for (size_t at = 0; at < kLookedAt; at += 2) {
    const auto character = static_cast<uint8_t>(start[at + 1 - zero]);
    if (start[at + zero] != '\0' || character < '\t' || character > '~') return false;
  }
  return true;
}

Format table_format(Input::Kind kind, std::string_view name) {
  return reads_tables() ? Format{kind} : Format{std::nullopt, Role::Data, name, kBuildWithArrow};
}

}  // namespace

Format format_of(const std::filesystem::path& file, Rules rules) {
  std::error_code error;
  if (!is_regular_file(file, error))
    throw UsageError("cannot read '{}': {}", file.string(), error ? error.message() : "it is not a regular file");
  if (file.string().ends_with(kMaskEnding)) return {std::nullopt, Role::Companion, "a mask", kGiveTokens};
  const std::string outer_extension = detail::lowercase(file.extension().string());
  if (outer_extension == ".npy" || outer_extension == ".bin") return {Input::Kind::Tokens};

  const Format binary{std::nullopt, Role::Other, "a binary file, with a zero byte near its start", kGiveData};
  const std::string bytes = first_bytes(file);
  if (rules == Rules::Original && is_skippable_zstd(bytes)) return binary;
  const bool is_encoded = is_gzip(bytes) || is_zstd(bytes) || detail::has_utf16_mark(bytes);
  const std::string start = is_encoded ? first_text(file) : bytes;
  if (start.starts_with(kNpyMagic)) return {Input::Kind::Tokens};
  const std::string extension = content_extension(file);
  const bool lines = extension == ".jsonl" || extension == ".ndjson" || extension == ".json" ||
                     (extension == ".jsonlines" && rules == Rules::Current);
  const bool has_zero = start.find('\0') != std::string::npos;
  const Format text{lines ? Input::Kind::Json : Input::Kind::Text};
  if (rules == Rules::Original) return has_zero ? binary : text;

  const Signature* signature = find_signature(bytes);
  if (signature == nullptr) signature = find_signature(start, extension);
  if (signature != nullptr && signature->kind) {
    if (is_encoded) return {std::nullopt, Role::Data, "a Parquet or Arrow file inside gzip or zstd", "decompress it"};
    return table_format(*signature->kind, signature->name);
  }
  if (signature != nullptr) {
    // A compressed archive may hold anything, like any other archive.
    const bool is_archive = extension == ".tar" && signature->advice == kRecompress;
    return {std::nullopt, is_archive ? Role::Container : signature->role, signature->name, signature->advice};
  }
  if (is_gzip(start) || is_zstd(start)) return {std::nullopt, Role::Data, "compressed twice", "decompress it once"};
  if (extension == ".bin") return {std::nullopt, Role::Data, "a compressed .bin file", "decompress it"};
  const bool is_csv = extension == ".csv" || extension == ".tsv";
  if (!has_zero) return is_csv ? table_format(Input::Kind::Csv, "a CSV or TSV file") : text;
  if (is_unmarked_utf16(start) && (lines || is_csv || extension == ".txt"))
    return {std::nullopt, Role::Data, "UTF-16 text without a byte-order mark", kSaveAsUtf8};
  return {std::nullopt, lines || is_csv ? Role::Data : Role::Other, binary.name, binary.advice};
}

std::string first_text(const std::filesystem::path& file) { return start_of_text(file, kSniffedBytes); }

std::string start_of_text(const std::filesystem::path& file, size_t size) {
  TextStream stream(file, kSniffedBytes);
  std::string text;
  while (text.size() < size && stream.read(text)) continue;
  return text.substr(0, size);
}

std::string_view name_of_format(std::string_view start) {
  if (is_gzip(start)) return "compressed with gzip";
  if (is_zstd(start)) return "compressed with zstd";
  const Signature* signature = start.starts_with(kNpyMagic) ? nullptr : find_signature(start);
  return signature != nullptr ? signature->name : "";
}

std::string content_extension(const std::filesystem::path& file) {
  constexpr std::array kCompressions = {".gz"sv, ".zst"sv, ".zstd"sv, ".xz"sv, ".bz2"sv, ".lz4"sv};
  const std::filesystem::path name = detail::lowercase(file.filename().string());
  const bool compressed = std::ranges::count(kCompressions, name.extension().string()) > 0;
  return (compressed ? name.stem() : name).extension();
}

std::string first_bytes(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string bytes(kSniffedBytes, '\0');
  if (!stream.read(bytes.data(), kSniffedBytes) && !stream.eof())
    throw UsageError("cannot read '{}': {}", file.string(), detail::system_reason());
  bytes.resize(stream.gcount());
  return bytes;
}

}  // namespace braid::data
