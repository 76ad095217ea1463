#include <braid/base/choices.h>
#include <braid/base/error.h>
#include <braid/base/files.h>
#include <braid/data/tokens.h>

#include <algorithm>
#include <string>

namespace braid::data {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> visible_files(const fs::path& folder) {
  std::vector<fs::path> files;
  try {
    for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::end(entry); ++entry) {
      if (entry->path().filename().string().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (entry->is_regular_file()) {
        files.push_back(entry->path());
      }
    }
  } catch (const fs::filesystem_error& error) {
    throw UsageError("cannot list '{}': {}", folder.string(), error.code().message());
  }
  std::ranges::sort(files);
  return files;
}

/// Text has no zero byte near its start, unless a mark says that it is UTF-16.
bool looks_binary(std::string_view bytes) {
  constexpr size_t kStart = 8192;
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) return false;
  return bytes.substr(0, kStart).find('\0') != std::string_view::npos;
}

}  // namespace

Tokens::Tokens(const std::vector<fs::path>& paths, int64_t vocabulary) : vocabulary_(vocabulary) {
  if (paths.empty()) throw UsageError("a corpus needs at least one file");
  for (const fs::path& path : paths) {
    const size_t before = parts_.size();
    std::error_code reported_by_add;
    if (fs::is_directory(path, reported_by_add)) {
      for (const fs::path& file : visible_files(path)) add(file);
      if (parts_.size() == before) throw UsageError("the folder '{}' holds no text and no .npy file", path.string());
    } else if (!add(path)) {
      throw UsageError("'{}' is a binary file; give text, or a 1-D .npy file of integer tokens", path.string());
    }
  }
}

bool Tokens::add(const fs::path& path) {
  const std::string extension = detail::lowercase(path.extension().string());
  if (extension == ".jsonl") {
    throw UsageError("'{}' is JSON Lines, which this release does not read; give its text as a plain file",
                     path.string());
  }

  Part part{path};
  const auto mapping = std::make_shared<const detail::MappedFile>(path);
  if (extension == ".npy" || mapping->bytes().starts_with(kNpyMagic)) {
    part.mapping = mapping;
    part.array = parse_npy(mapping->bytes(), path.string());
  } else {
    if (looks_binary(mapping->bytes())) return false;
    part.text = std::make_shared<const std::string>(detail::read_text(path));
    part.array.bytes = *part.text;
  }
  if (!parts_.empty() && is_text() != (part.text != nullptr)) {
    throw UsageError("'{}' and '{}' mix text and tokens; give files of one kind", parts_.front().path.string(),
                     path.string());
  }
  part.end = (parts_.empty() ? 0 : size()) + part.array.size();
  parts_.push_back(std::move(part));
  return true;
}

void Tokens::read(int64_t start, std::span<int64_t> tokens) const {
  if (start < 0 || std::ssize(tokens) > size() - start) {
    throw Error("cannot read {} tokens from position {} of {}", tokens.size(), start, size());
  }
  while (!tokens.empty()) {
    const Part& part = *std::ranges::upper_bound(parts_, start, {}, &Part::end);
    const int64_t count = std::min<int64_t>(std::ssize(tokens), part.end - start);
    const IntegerArray slice = part.array.slice(start - part.begin(), count);
    const std::span<int64_t> filled = tokens.first(count);
    slice.decode(filled);
    if (part.mapping) part.mapping->release(slice.bytes);
    const auto bad = std::ranges::find_if(filled, [this](int64_t token) { return token < 0 || token >= vocabulary_; });
    if (bad != filled.end()) {
      throw UsageError("'{}' has the token {} at position {}, but the model's vocabulary runs from 0 to {}",
                       part.path.string(), *bad, start - part.begin() + (bad - filled.begin()), vocabulary_ - 1);
    }
    tokens = tokens.subspan(count);
    start += count;
  }
}

void Tokens::check(int64_t most) const {
  constexpr int64_t kBlock = 1 << 18;
  const int64_t end = std::min(most, size());
  std::vector<int64_t> block;
  for (int64_t start = 0; start < end; start += kBlock) {
    block.resize(std::min(kBlock, end - start));
    read(start, block);
  }
}

}  // namespace braid::data
