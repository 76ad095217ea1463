#include "tests/fuzz/parts.h"

#include "support/files.h"
#include "tests/helpers/temp_folder.h"

#include <algorithm>

namespace braid::fuzz {
namespace {

constexpr std::string_view kPartMark = "\n==> ";

bool is_safe_name(std::string_view name) {
  constexpr size_t kLongest = 100;
  const auto is_fit = [](unsigned char letter) { return letter > ' ' && letter <= '~'; };
  return !name.empty() && name.size() <= kLongest && std::ranges::all_of(name, is_fit) && !name.starts_with('/') &&
         !name.ends_with('/') && !name.ends_with('.') && name.find("..") == std::string_view::npos;
}

}  // namespace

std::string join_parts(const Parts& parts) {
  std::string input;
  for (const auto& [name, bytes] : parts) input += fmt::format("{}{}\n{}", kPartMark, name, bytes);
  return input;
}

Parts split_parts(std::string_view input) {
  Parts parts;
  for (size_t mark = input.find(kPartMark); mark != std::string_view::npos;) {
    const size_t begin = mark + kPartMark.size();
    mark = input.find(kPartMark, begin);
    const std::string_view part = input.substr(begin, mark - begin);
    const std::string_view name = part.substr(0, part.find('\n'));
    if (is_safe_name(name)) parts.emplace(name, part.substr(std::min(name.size() + 1, part.size())));
  }
  return parts;
}

const std::filesystem::path& write_parts(const Parts& parts) {
  static const test::TempFolder scratch;
  for (const auto& entry : std::filesystem::directory_iterator(scratch.path())) remove_all(entry.path());
  for (const auto& [name, bytes] : parts) {
    const std::filesystem::path file = scratch / name;
    // If a file has the folder's name, writing refuses the input.
    if (std::error_code taken; name.find('/') != std::string::npos) create_directories(file.parent_path(), taken);
    detail::write_file(file, bytes);
  }
  return scratch.path();
}

}  // namespace braid::fuzz

// FileStamp waits for a new file to grow older than a tick of the clock, which would take far longer than any parser.
// So the linker sends braid's calls of nanosleep here.
// NOLINTNEXTLINE(readability-identifier-naming): the linker has chosen the name
extern "C" int __wrap_nanosleep(const timespec* /*duration*/, timespec* /*left*/) { return 0; }
