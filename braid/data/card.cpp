#include <braid/base/files.h>
#include <braid/data/card.h>

#include <fmt/format.h>

#include <fnmatch.h>

#include <algorithm>
#include <sstream>

namespace braid::data {
namespace {

/// The scalars of a YAML value that is one scalar, or a list of them in brackets.
std::vector<std::string> scalars_in(const std::string& value) {
  constexpr const char* kAround = " \t\"'";
  const size_t first = value.find_first_not_of(kAround);
  const bool is_list = first != std::string::npos && value[first] == '[';
  std::istringstream items(is_list ? value.substr(first + 1, value.rfind(']') - first - 1) : value);
  std::vector<std::string> scalars;
  for (std::string item; std::getline(items, item, is_list ? ',' : '\n');) {
    item.erase(item.find_last_not_of(kAround) + 1).erase(0, item.find_first_not_of(kAround));
    if (!item.empty()) scalars.push_back(item.starts_with("./") ? item.substr(2) : item);
  }
  return scalars;
}

}  // namespace

// Each entry of `data_files` is a list item with the keys `split` and `path`, of which the second may be a list.
Card::Card(const std::filesystem::path& readme) {
  const std::string whole = detail::read_text(readme);
  if (whole.starts_with("---")) text_ = whole.substr(0, whole.find("\n---"));
  std::istringstream lines(text_);
  bool in_paths = false;
  for (std::string line; std::getline(lines, line);) {
    line.erase(0, line.find_first_not_of(' '));
    const bool is_item = line.starts_with("- ");
    line.erase(0, is_item ? line.find_first_not_of("- ") : 0);
    const bool is_split = line.starts_with("split:");
    const bool is_path = line.starts_with("path:");
    if ((is_split || is_path) && (is_item || data_files_.empty())) data_files_.emplace_back();
    in_paths = is_path || (in_paths && is_item && line.find(':') == std::string::npos);
    for (std::string& scalar : scalars_in(line.substr(line.find(':') + 1))) {
      if (is_split) data_files_.back().split = scalar;
      if (in_paths) data_files_.back().patterns.push_back(std::move(scalar));
    }
  }
  std::erase_if(data_files_, [](const DataFiles& entry) { return entry.split.empty(); });
}

bool Card::has_any(std::initializer_list<std::string_view> keys) const {
  return std::ranges::any_of(
      keys, [this](std::string_view key) { return text_.find(fmt::format("\n{}:", key)) != std::string::npos; });
}

std::vector<std::string> Card::splits() const {
  std::vector<std::string> names;
  for (const DataFiles& entry : data_files_) names.push_back(entry.split);
  return names;
}

std::optional<std::string> Card::split_of(const std::filesystem::path& file) const {
  for (const auto& [split, patterns] : data_files_) {
    for (const std::string& pattern : patterns) {
      if (fnmatch(pattern.c_str(), file.c_str(), pattern.find("**") == std::string::npos ? FNM_PATHNAME : 0) == 0)
        return split;
    }
  }
  return std::nullopt;
}

}  // namespace braid::data
