#pragma once

#include <braid/error.h>

#include "download/environment.h"

#include <cstdint>
#include <optional>
#include <string>

namespace braid::download {

/// A failure of the network or of a server that another attempt may not meet.
class TransientError : public Error {
 public:
  explicit TransientError(const std::string& reason, bool connected = true, std::optional<int64_t> retry_after = {})
      : Error("{}", reason), connected(connected), retry_after(retry_after) {}

  bool connected;                      ///< Whether there was a connection at all.
  std::optional<Seconds> retry_after;  ///< How long the server has asked to be left alone.
};

/// Counts the failures in a row of one request, and waits twice as long after each.
class Retries {
 public:
  explicit Retries(int most = 5) : most_(most) {}

  /// Waits until the next attempt is due. Returns false at once if there is to be none.
  bool wait_after(const TransientError& failure);
  /// Forgets the failures, after an attempt that has made progress.
  void reset() { failures_ = 0; }

 private:
  int most_;
  int failures_ = 0;
};

}  // namespace braid::download
