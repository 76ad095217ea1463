#include <braid/base/choices.h>
#include <braid/base/error.h>
#include <braid/data/inputs.h>
#include <braid/data/npy.h>
#include <braid/data/stream.h>

#include <fnmatch.h>

#include <algorithm>
#include <optional>

namespace braid::data {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAdvice = "give text, JSON Lines, or tokens in a 1-D .npy or a .bin file";
constexpr std::string_view kMaskEnding = ".mask.npy";

std::vector<fs::path> visible_files(const fs::path& folder, const fs::path& left_out, int deepest = INT32_MAX) {
  std::vector<fs::path> files;
  try {
    const auto options = fs::directory_options::follow_directory_symlink;
    for (auto entry = fs::recursive_directory_iterator(folder, options); entry != fs::end(entry); ++entry) {
      const std::string name = entry->path().filename();
      if (name.starts_with('.') || entry.depth() >= deepest || entry->path() == left_out)
        entry.disable_recursion_pending();
      if (!name.starts_with('.') && !name.ends_with(kMaskEnding) && entry->is_regular_file())
        files.push_back(entry->path());
    }
  } catch (const fs::filesystem_error& error) {
    throw UsageError("cannot list '{}': {}", folder.string(), error.code().message());
  }
  std::ranges::sort(files);
  return files;
}

bool matches(fs::path::iterator pattern, fs::path::iterator pattern_end, fs::path::iterator name,
             fs::path::iterator name_end) {
  if (pattern == pattern_end || name == name_end) return pattern == pattern_end && name == name_end;
  if (*pattern == "**") {
    return matches(std::next(pattern), pattern_end, name, name_end) ||
           matches(pattern, pattern_end, std::next(name), name_end) || std::next(pattern) == pattern_end;
  }
  return fnmatch(pattern->c_str(), name->c_str(), 0) == 0 &&
         matches(std::next(pattern), pattern_end, std::next(name), name_end);
}

std::vector<fs::path> matching_files(const fs::path& whole_pattern, const fs::path& left_out) {
  fs::path folder = fs::absolute(whole_pattern);
  std::error_code absent;
  while (!fs::is_directory(folder, absent)) folder = folder.parent_path();
  const fs::path pattern = fs::absolute(whole_pattern).lexically_relative(folder);
  const bool any_depth = std::ranges::find(pattern, "**") != pattern.end();
  std::vector<fs::path> files = visible_files(
      folder, left_out, any_depth ? INT32_MAX : static_cast<int>(std::distance(pattern.begin(), pattern.end())) - 1);
  std::erase_if(files, [&](const fs::path& file) {
    const fs::path name = file.lexically_relative(folder);
    return !matches(pattern.begin(), pattern.end(), name.begin(), name.end());
  });
  return files;
}

// Nothing for a binary file: one with a zero byte near its start.
std::optional<Input::Kind> kind_of(const fs::path& file) {
  constexpr size_t kStart = 8192;
  std::error_code error;
  if (!fs::is_regular_file(file, error)) {
    throw UsageError("cannot read '{}': {}", file.string(), error ? error.message() : "it is not a regular file");
  }
  fs::path name = detail::lowercase(file.filename().string());
  if (name.extension() == ".npy" || name.extension() == ".bin") return Input::Kind::Tokens;
  std::string start;
  TextStream(file).read(start);
  if (start.starts_with(kNpyMagic)) return Input::Kind::Tokens;
  if (start.find('\0') < kStart) return std::nullopt;
  if (name.extension() == ".gz" || name.extension() == ".zst" || name.extension() == ".zstd") name = name.stem();
  const bool lines = name.extension() == ".jsonl" || name.extension() == ".ndjson" || name.extension() == ".json";
  return lines ? Input::Kind::JsonLines : Input::Kind::Text;
}

}  // namespace

Listing find_inputs(const std::vector<fs::path>& paths, const FindOptions& options) {
  const fs::path& left_out = options.left_out;
  if (paths.empty()) throw UsageError("a corpus needs at least one file");
  std::vector<Input> inputs;
  for (const fs::path& path : paths) {
    std::error_code reported_by_reading;
    const bool is_folder = fs::is_directory(path, reported_by_reading);
    const bool is_pattern =
        !fs::exists(path, reported_by_reading) && path.string().find_first_of("*?[") != std::string::npos;
    const size_t before = inputs.size();
    for (const fs::path& file : is_folder    ? visible_files(path, left_out)
                                : is_pattern ? matching_files(path, left_out)
                                             : std::vector{path}) {
      const std::optional<Input::Kind> kind = kind_of(file);
      if (kind) inputs.push_back({file, *kind, static_cast<size_t>(&path - paths.data()), !is_folder && !is_pattern});
      if (!kind && !is_folder)
        throw UsageError("'{}' is a binary file, with a zero byte near its start; {}", file.string(), kAdvice);
    }
    if (inputs.size() > before) continue;
    throw UsageError("'{}' {} no text and no tokens; {}", path.string(), is_folder ? "holds" : "matches", kAdvice);
  }
  for (const Input& input : inputs) {
    if ((input.kind == Input::Kind::Tokens) == (inputs.front().kind == Input::Kind::Tokens)) continue;
    throw UsageError("'{}' and '{}' mix text and tokens; give files of one kind", inputs.front().path.string(),
                     input.path.string());
  }
  return {inputs, {}};
}

fs::path mask_path(const fs::path& tokens) { return fs::path(tokens).replace_extension(kMaskEnding); }

}  // namespace braid::data
