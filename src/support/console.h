#pragma once

// All that braid shows to a user goes through these calls. None of them throws when a write fails, so a terminal or a
// pipe that has closed never ends a job. `check_output` reports the failure once the work is done.

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <utility>

namespace braid::detail {

/// `text` with its control characters, other than line ends and tabs, and its bytes that are not UTF-8 spelt out as
/// escapes. A path or a field from a user's file then cannot steer the terminal.
std::string printable(std::string_view text);

/// Writes `bytes` to standard output as they are, and flushes it.
void write_output(std::string_view bytes);

/// Writes the `printable` form of `message` to standard error, as a line that begins with "braid: ".
void write_notice(std::string_view message);

/// Formats a text, and writes its `printable` form to standard output.
template <typename... Args>
void say(fmt::format_string<Args...> text, Args&&... args) {
  write_output(printable(fmt::format(text, std::forward<Args>(args)...)));
}

/// Formats a message for `write_notice`.
template <typename... Args>
void notice(fmt::format_string<Args...> message, Args&&... args) {
  write_notice(fmt::format(message, std::forward<Args>(args)...));
}

/// Says that standard output is only a log of the work, and not its result. A reader that stops reading, as after
/// Ctrl-S or in a pager, then does not hold the work up, and it is no failure if the output was closed from the start.
void treat_output_as_log();

/// Whether the pipe or the terminal of standard output has closed.
bool output_reader_has_gone();

/// Waits until all output is written. Throws an Error if a write has failed since the last check, also one by stdio or
/// iostream. It is no failure that the reader has gone, or that the terminal has hung up.
void check_output();

}  // namespace braid::detail
