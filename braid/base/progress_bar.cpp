#include <braid/base/progress_bar.h>

#include <fmt/format.h>

#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

namespace braid::detail {

bool can_rewrite_lines(int descriptor) {
  const char* terminal = std::getenv("TERM");
  return isatty(descriptor) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

std::string clock_time(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

ProgressBar::ProgressBar(std::string task, int64_t total)
    : task_(std::move(task)), total_(total), terminal_(can_rewrite_lines(STDERR_FILENO)) {}

ProgressBar::~ProgressBar() {
  if (terminal_ && shown_ != start_) std::fputs("\r\x1b[K", stderr);
}

void ProgressBar::show(int64_t done) {
  constexpr int kWidth = 30;
  const auto now = Clock::now();
  if (done <= 0 || now - shown_ < std::chrono::milliseconds(terminal_ ? 100 : 10'000)) return;
  shown_ = now;
  const double share = static_cast<double>(done) / static_cast<double>(std::max(total_, done));
  const double left = std::chrono::duration<double>(now - start_).count() * (1 - share) / share;
  const std::string line =
      fmt::format("{} [{:{}}] {:3.0f}%  {} left", task_, std::string(static_cast<size_t>(share * kWidth), '='), kWidth,
                  100 * share, clock_time(left));
  fmt::print(stderr, "{}{}{}", terminal_ ? "\r\x1b[K" : "", line, terminal_ ? "" : "\n");
}

}  // namespace braid::detail
