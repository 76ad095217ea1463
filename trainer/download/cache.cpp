#include "download/cache.h"

#include <braid/error.h>

#include "support/durable.h"
#include "support/files.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cctype>
#include <fstream>

namespace braid::download {
namespace {

namespace fs = std::filesystem;

std::string folder_name(std::string name) {
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  return "models--" + name;
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK) == 0) return;
  throw UsageError("cannot write to '{}': {}; set HF_HUB_CACHE to a folder that can be written", folder.string(),
                   error ? error.message() : detail::system_reason());
}

/// The names in a list of huggingface_hub's. Empty if there is no such list.
FileNames listed_in(const fs::path& tree) {
  if (std::error_code absent; !is_regular_file(tree, absent)) return {};
  const auto list = nlohmann::json::parse(std::ifstream(tree), nullptr, /*allow_exceptions=*/false);
  if (!list.contains("files") || !list["files"].is_object()) return {};
  FileNames names;
  for (const auto& file : list["files"].items()) {
    if (is_inner_path(file.key())) names.insert(file.key());
  }
  return names;
}

}  // namespace

bool is_commit_hash(std::string_view text) { return is_hexadecimal(text, 40); }

bool is_hexadecimal(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_inner_path(std::string_view path) {
  const size_t slash = path.find('/');
  return is_plain_name(path.substr(0, slash)) &&
         (slash == std::string_view::npos || is_inner_path(path.substr(slash + 1)));
}

bool is_plain_name(std::string_view name) {
  constexpr size_t kLongest = 200;  // A file's name has 255 bytes, of which a suffix takes some.
  const auto is_unfit = [](unsigned char letter) {
    return letter == '/' || letter == '\\' || std::iscntrl(letter) != 0;
  };
  return !name.empty() && name.size() <= kLongest && name != "." && name != ".." &&
         std::ranges::none_of(name, is_unfit);
}

ModelCache::ModelCache(const Path& cache, const std::string& name)
    : folder_(cache / folder_name(name)), locks_(cache / ".locks" / folder_name(name)) {}

std::optional<std::string> ModelCache::commit_of(const std::string& revision) const {
  if (is_commit_hash(revision)) return revision;
  const Path ref = folder_ / "refs" / revision;
  if (std::error_code absent; !is_regular_file(ref, absent)) return std::nullopt;
  const std::string text = detail::read_text(ref, 1);
  const std::string commit = text.substr(0, text.find('\n'));
  return is_plain_name(commit) ? std::optional(commit) : std::nullopt;
}

FileNames ModelCache::known_files(const std::string& commit) const {
  FileNames names = listed_in(tree_file(commit));
  std::error_code absent;
  for (const auto& entry : fs::recursive_directory_iterator(snapshot(commit), absent))
    names.insert(entry.path().lexically_relative(snapshot(commit)));
  return names;
}

bool ModelCache::knows_about(const std::string& commit, const std::string& file) const {
  std::error_code absent;
  return exists(symlink_status(snapshot(commit) / file, absent)) || exists(absence_note(commit, file), absent) ||
         !listed_in(tree_file(commit)).empty();
}

void ModelCache::prepare_for_writing() const {
  make_folder(locks_);
  make_folder(blobs());
}

void ModelCache::set_ref(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const Path ref = folder_ / "refs" / revision;
  make_folder(ref.parent_path());
  detail::replace_file(ref, commit);
}

void ModelCache::note_absent(const std::string& commit, const std::string& file) const {
  if (knows_about(commit, file)) return;
  make_folder(absence_note(commit, file).parent_path());
  detail::write_file(absence_note(commit, file), "");
}

void ModelCache::link(const std::string& commit, const std::string& file, const std::string& etag) const {
  const Path entry = snapshot(commit) / file;
  const Path blob = blobs() / etag;
  make_folder(entry.parent_path());
  std::error_code error;
  if (exists(entry, error)) return;
  remove(entry, error);  // A link whose blob was deleted.
  create_symlink(blob.lexically_relative(entry.parent_path()), entry, error);
  if (!error || error == std::errc::file_exists) return;
  // On a file system without links, huggingface_hub keeps the files themselves in the snapshot.
  detail::rename_durably(blob, entry);
}

}  // namespace braid::download
