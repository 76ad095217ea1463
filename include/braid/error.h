#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace braid {

/// A failure while running. The message is complete: it can be shown to a user as it is.
class Error : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Error(fmt::format_string<Args...> message, Args&&... args)
      : std::runtime_error(fmt::format(message, std::forward<Args>(args)...)) {}
};

/// Bad usage, configuration or input. The message names what was received, what was expected, and the fix.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A checkpoint is no longer as it was saved: a file is missing, cut short or changed.
class DamagedCheckpoint : public UsageError {
 public:
  using UsageError::UsageError;
};

}  // namespace braid
