#include "data/token_file.h"

#include "data/bin.h"
#include "data/formats.h"
#include "support/choices.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

/// The first `name_of(x)` that exists, where x is `tokens` and then each target in its chain of symbolic links.
std::optional<fs::path> find_companion(fs::path tokens, fs::path (*name_of)(const fs::path&), Rules rules) {
  while (!exists(symlink_status(name_of(tokens)))) {
    if (rules == Rules::Original || !is_symlink(tokens)) return std::nullopt;
    tokens = tokens.parent_path() / read_symlink(tokens);
  }
  return name_of(tokens);
}

void read_npy(StoredArray& array, std::string_view start, ArrayRole role, Rules rules) {
  const StampedFile& file = *array.file;
  array.layout = parse_npy(start, file.size(), file.path().string(), role);
  array.trailer = Trailer::read(file, array.layout.end());
  if (array.trailer || array.layout.end() == file.size() || rules == Rules::Original) return;
  throw UsageError(
      "'{}' has {} bytes after its array of {} values, as when numpy.save writes to one file twice; save one array in "
      "each file",
      file.path().string(), file.size() - array.layout.end(), array.layout.size);
}

// A mask without a trailer is the user's own or an old one, and only its length can be checked.
void check_mask(const StoredArray& tokens, const std::optional<StoredArray>& mask) {
  const fs::path& path = tokens.file->path();
  if (!mask) {
    if (!tokens.trailer || tokens.trailer->mask().empty()) return;
    throw UsageError(
        "'{}' was prepared with a mask that keeps its prompts out of the loss, but '{}' is missing; copy the mask "
        "there, or prepare the data again",
        path.string(), mask_path(path).string());
  }
  if (mask->layout.size != tokens.layout.size) {
    throw UsageError("'{}' has {} tokens, but its mask '{}' has {}; prepare it again", path.string(),
                     tokens.layout.size, mask->file->path().string(), mask->layout.size);
  }
  if (tokens.trailer && mask->trailer && tokens.trailer->mask() != mask->trailer->mask()) {
    throw UsageError("the mask '{}' was written for other tokens than those in '{}'; prepare the data again",
                     mask->file->path().string(), path.string());
  }
}

}  // namespace

std::string_view StoredArray::read(StampedFile::Reader& reader, int64_t position, int64_t count) const {
  const auto width = static_cast<int64_t>(layout.type.width);
  return reader.read(layout.offset + (position * width), count * width);
}

TokenFile::TokenFile(const fs::path& path, Rules rules, int64_t sampled_bytes)
    : tokens{std::make_shared<StampedFile>(path, sampled_bytes)} {
  const StampedFile& file = *tokens.file;
  const std::string start = file.read(0, kLongestHeader);
  const bool is_bin = detail::lowercase(path.extension().string()) == ".bin" && !start.starts_with(kNpyMagic);
  const auto index = is_bin && rules == Rules::Current ? find_companion(path, index_path, rules) : std::nullopt;
  if (const std::string_view other = name_of_format(start); !other.empty() && !index && rules == Rules::Current)
    throw UsageError("'{}' is {}; give tokens as an uncompressed 1-D .npy or .bin file", path.string(), other);
  if (index) {
    const auto index_file = std::make_shared<StampedFile>(*index, sampled_bytes);
    tokens.layout = parse_megatron(file, *index_file);
    records = RecordIndex::of_megatron(index_file, tokens.layout);
  } else if (is_bin) {
    tokens.layout = parse_bin(file, rules);
  } else {
    read_npy(tokens, start, ArrayRole::Tokens, rules);
    if (tokens.trailer) records = tokens.trailer->records(tokens.file);
  }

  if (const auto found = find_companion(path, mask_path, rules)) {
    mask = StoredArray{std::make_shared<StampedFile>(*found, sampled_bytes)};
    read_npy(*mask, mask->file->read(0, kLongestHeader), ArrayRole::Mask, rules);
  }
  check_mask(tokens, mask);
}

}  // namespace braid::data
