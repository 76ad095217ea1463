#include "support/progress_bar.h"

#include "support/console.h"
#include "support/place.h"

#include <fmt/format.h>

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string_view>

namespace braid::detail {

bool can_rewrite_lines(int descriptor) { return isatty(descriptor) != 0 && variable("TERM") != "dumb"; }

std::string styled(int descriptor, Style style, std::string_view text) {
  if (!can_rewrite_lines(descriptor) || !variable("NO_COLOR").empty()) return printable(text);
  return fmt::format("\x1b[{}m{}\x1b[0m", static_cast<int>(style), printable(text));
}

std::string with_bar(int descriptor, std::string_view line, double share) {
  constexpr int64_t kWidest = 30;
  constexpr int64_t kNarrowest = 4;
  winsize window{};
  ioctl(descriptor, TIOCGWINSZ, &window);
  const int64_t columns = (window.ws_col > 0 ? window.ws_col : 80) - 1;
  const int64_t width = std::min(kWidest, columns - std::ssize(line) - 3);
  if (width < kNarrowest) {
    auto end = static_cast<size_t>(columns);
    while (end > 0 && end < line.size() && (line[end] & 0xC0) == 0x80) --end;  // Never within a UTF-8 character.
    return std::string(line.substr(0, end));
  }
  const auto filled = static_cast<int64_t>(share * static_cast<double>(width));
  return fmt::format("{} [{}{}]", line, styled(descriptor, Style::Green, std::string(filled, '=')),
                     std::string(width - filled, ' '));
}

std::string clock_time(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

ProgressBar::ProgressBar(std::string_view task, int64_t total)
    : task_(printable(task)), total_(total), terminal_(can_rewrite_lines(STDERR_FILENO)) {}

ProgressBar::~ProgressBar() {
  if (shown_ != start_) clear_line();
}

void ProgressBar::clear_line() {
  if (can_rewrite_lines(STDERR_FILENO)) std::fputs("\r\x1b[K", stderr);
}

void ProgressBar::show(int64_t done) {
  const auto now = Clock::now();
  if (done <= 0 || now - shown_ < std::chrono::milliseconds(terminal_ ? 100 : 10'000)) return;
  shown_ = now;
  const double share = static_cast<double>(done) / static_cast<double>(std::max(total_, done));
  const double left = std::chrono::duration<double>(now - start_).count() * (1 - share) / share;
  const std::string line =
      with_bar(STDERR_FILENO, fmt::format("{} {:3.0f}%  {} left", task_, 100 * share, clock_time(left)), share);
  std::fputs((terminal_ ? "\r\x1b[K" + line : line + "\n").c_str(), stderr);
}

}  // namespace braid::detail
