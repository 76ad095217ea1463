#pragma once

/// \file
/// The exceptions that braid throws.

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace braid {

/// The base of all errors that braid throws. Its message is complete, and can be shown to a user as it is.
class Error : public std::runtime_error {
 public:
  /// Formats the message from a format string and its arguments, as `fmt::format` does.
  template <typename... Args>
  explicit Error(fmt::format_string<Args...> message, Args&&... args)
      : std::runtime_error(fmt::format(message, std::forward<Args>(args)...)) {}
};

/// An error in the usage, the configuration or the input, which no restart would cure. Its message names what was
/// received, what was expected, and the fix.
class UsageError : public Error {
 public:
  /// Formats the message as `Error` does.
  using Error::Error;
};

/// The error for a checkpoint that is no longer as it was saved: a file is missing, cut short or changed.
class DamagedCheckpoint : public UsageError {
 public:
  /// Formats the message as `Error` does.
  using UsageError::UsageError;
};

}  // namespace braid
