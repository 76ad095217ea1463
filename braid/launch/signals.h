#pragma once

#include <braid/base/descriptor.h>

#include <csignal>
#include <initializer_list>
#include <map>
#include <optional>

namespace braid::detail {

/// While it lives, signals arrive as input on a descriptor, whichever thread they hit. One may exist at a time.
class SignalInbox {
 public:
  /// Catches SIGCHLD, and those of `signals` that the process does not ignore (as under nohup).
  SignalInbox(std::initializer_list<int> signals);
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
