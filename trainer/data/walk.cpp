#include "data/walk.h"

#include "support/descriptor.h"

#include <fmt/ranges.h>

#include <fnmatch.h>
#include <sys/stat.h>

#include <algorithm>
#include <optional>
#include <set>
#include <span>

namespace braid::data {
namespace {

namespace fs = std::filesystem;

using Names = std::span<const std::string>;
using Identity = std::pair<dev_t, ino_t>;

/// Whether the path `names` matches `pattern`; or, with `as_folder`, whether a path below it can.
bool matches(Names pattern, Names names, bool as_folder) {
  // How many parts of the pattern the names so far can have used up. To try each in turn would take exponential time.
  std::set<size_t> used = {0};
  for (const std::string& name : names) {
    std::set<size_t> next;
    for (auto at = used.begin(); at != used.end() && *at < pattern.size(); ++at) {
      if (pattern[*at] == "**") {
        if (*at + 1 == pattern.size()) return true;
        used.insert(*at + 1);
        next.insert(*at);
      } else if (fnmatch(pattern[*at].c_str(), name.c_str(), 0) == 0) {
        next.insert(*at + 1);
      }
    }
    used = std::move(next);
  }
  return as_folder ? !used.empty() && *used.begin() < pattern.size() : used.contains(pattern.size());
}

std::vector<std::string> sorted_names(const fs::path& folder) {
  std::vector<std::string> names;
  try {
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  } catch (const fs::filesystem_error& error) {
    throw UsageError("cannot list '{}': {}", folder.string(), error.code().message());
  }
  std::ranges::sort(names);
  return names;
}

class Walk {
 public:
  Walk(std::vector<std::string> pattern, const PathTest& is_output, Skipped& skipped)
      : pattern_(std::move(pattern)), is_output_(is_output), skipped_(skipped) {}

  std::vector<fs::path> from(const fs::path& folder) && {
    enter(folder);
    return std::move(files_);
  }

 private:
  static std::optional<Identity> identity_of(const fs::path& path) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0) return std::nullopt;
    return Identity{status.st_dev, status.st_ino};
  }

  void enter(const fs::path& folder) {
    open_folders_.push_back(identity_of(folder));
    for (const std::string& name : sorted_names(folder)) {
      names_.push_back(name);
      visit(folder / name);
      names_.pop_back();
    }
    open_folders_.pop_back();
  }

  void visit(const fs::path& path) {
    const bool is_match = matches(pattern_, names_, /*as_folder=*/false);
    const bool may_hold_match = matches(pattern_, names_, /*as_folder=*/true);
    if (!is_match && !may_hold_match) return;
    struct stat status{};
    const int error = stat(path.c_str(), &status) == 0 ? 0 : errno;
    const bool is_folder = error == 0 && S_ISDIR(status.st_mode);
    if (error == 0 && !is_folder && !is_match) return;
    const Identity identity{status.st_dev, status.st_ino};

    if (names_.back().starts_with('.')) return skipped_.add("hidden", path);
    if (error == ENOENT || error == ELOOP || error == ENOTDIR) return skipped_.add("a broken symbolic link", path);
    if (error != 0) throw UsageError("cannot read '{}': {}", path.string(), detail::system_reason(error));
    if (is_output_ && is_output_(path)) return skipped_.add("braid's own output, or a model", path);
    if (S_ISREG(status.st_mode)) return files_.push_back(path);
    if (!is_folder) return skipped_.add("a pipe, a socket or a device", path);
    if (!may_hold_match) return skipped_.add("a folder, and the pattern stands for files", path);
    if (std::ranges::count(open_folders_, std::optional(identity)) > 0)
      return skipped_.add("a link to a folder that holds it", path);
    enter(path);
  }

  std::vector<std::string> pattern_;
  const PathTest& is_output_;
  Skipped& skipped_;
  std::vector<std::string> names_;  // The path from the first folder to the present entry.
  std::vector<std::optional<Identity>> open_folders_;
  std::vector<fs::path> files_;
};

}  // namespace

void Skipped::add(std::string_view reason, const fs::path& file) {
  names_[std::string(reason)].push_back(file.string());
}

std::vector<std::string> Skipped::notices() const {
  constexpr size_t kMostNamed = 40;
  std::vector<std::string> notices;
  for (const auto& [reason, names] : names_) {
    const Names named = Names(names).first(std::min(names.size(), kMostNamed));
    notices.push_back(
        fmt::format("skipped '{}'{}, {} is {}", fmt::join(named, "', '"),
                    names.size() > kMostNamed ? fmt::format(" and {} more", names.size() - kMostNamed) : "",
                    names.size() == 1 ? "which" : "each of which", reason));
  }
  return notices;
}

std::vector<fs::path> files_below(const fs::path& folder, const PathTest& is_output, Skipped& skipped) {
  return Walk({"**"}, is_output, skipped).from(folder);
}

bool matches_pattern(const fs::path& pattern, const fs::path& file) {
  using List = std::vector<std::string>;
  return matches(List(pattern.begin(), pattern.end()), List(file.begin(), file.end()), /*as_folder=*/false);
}

std::vector<fs::path> files_matching(const fs::path& pattern, const PathTest& is_output, Skipped& skipped) {
  fs::path folder = fs::absolute(pattern);
  std::error_code absent;
  while (!fs::is_directory(folder, absent)) folder = folder.parent_path();
  const fs::path rest = fs::absolute(pattern).lexically_relative(folder);
  return Walk({rest.begin(), rest.end()}, is_output, skipped).from(folder);
}

}  // namespace braid::data
