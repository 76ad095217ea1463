#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace braid::detail {

/// Whether that descriptor is a terminal on which a line can be rewritten.
bool can_rewrite_lines(int descriptor);

enum class Style : uint8_t { Bold = 1, Green = 32 };

/// `text` in that style if the descriptor is such a terminal, and NO_COLOR is not set.
std::string styled(int descriptor, Style style, std::string_view text);

/// `line`, and a bar that is filled to `share`, as far as they fit in one line of the descriptor's terminal.
std::string with_bar(int descriptor, std::string_view line, double share);

/// "0:07", "1:02:07".
std::string clock_time(double seconds);

/// Shows on stderr how far a long task has come: as a bar on a terminal, and otherwise as a line every ten seconds.
class ProgressBar {
 public:
  ProgressBar(std::string_view task, int64_t total);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  /// Clears the bar.
  ~ProgressBar();

  void show(int64_t done);
  /// Makes room for a message, if a bar is on the terminal. The next `show` draws the bar again.
  static void clear_line();

 private:
  using Clock = std::chrono::steady_clock;

  std::string task_;
  int64_t total_;
  bool terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

}  // namespace braid::detail
