#pragma once

#include "support/descriptor.h"

#include <csignal>
#include <map>
#include <optional>

namespace braid::detail {

/// While it lives, signals arrive as input on a descriptor, whichever thread they hit. One may exist at a time.
class SignalInbox {
 public:
  /// Catches SIGCHLD, SIGTSTP and the `stop_signals`, unless the process ignores them. Each Ctrl-C arrives once.
  SignalInbox();
  SignalInbox(const SignalInbox&) = delete;
  SignalInbox& operator=(const SignalInbox&) = delete;
  ~SignalInbox() { restore(); }

  /// Readable when a signal has arrived.
  int descriptor() const { return pipe_.reader.get(); }

  /// The oldest signal that has not been taken.
  std::optional<int> take() const;

  /// Puts the earlier handlers back. Safe between fork and exec.
  void restore() const;

 private:
  Pipe pipe_;
  std::map<int, struct sigaction> earlier_;
};

}  // namespace braid::detail
