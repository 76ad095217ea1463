#include <braid/base/console.h>
#include <braid/base/descriptor.h>

#include <atomic>
#include <cstdio>

namespace braid::detail {
namespace {

std::atomic<int> output_errno = 0;

}  // namespace

std::string printable(std::string_view text) {
  constexpr std::string_view kKept = "\n\t\"\\";
  std::string result;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(kKept), text.size());
    const std::string quoted = fmt::format("{:?}", text.substr(0, end));
    result.append(quoted, 1, quoted.size() - 2).append(text.substr(end, 1));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return result;
}

void write_output(std::string_view bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), stdout) != bytes.size() || std::fflush(stdout) != 0) {
    output_errno = errno;
  }
}

void write_notice(std::string_view message) {
  std::fputs(fmt::format("braid: {}\n", printable(message)).c_str(), stderr);
}

void check_output() {
  const int code = output_errno;
  if (code != 0 && code != EPIPE) throw Error("cannot write to standard output: {}", system_reason(code));
}

}  // namespace braid::detail
