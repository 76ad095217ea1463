#pragma once

#include "launch/signals.h"
#include "support/descriptor.h"

#include <sys/types.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace braid::detail {

/// A child process that leads its own process group, so that a wrapper script and what it starts are treated as one.
/// The group is killed when this object is destroyed, or when the parent dies, even of SIGKILL.
class Process {
 public:
  struct Spec {
    std::vector<std::string> command;

    /// Set on top of the parent's environment.
    std::map<std::string, std::string> variables;

    /// Whether it shares the parent's standard input. Otherwise it reads nothing.
    bool reads_input = false;
    /// If set, the child is a copy of the parent that runs this, and `command` only names it.
    std::function<int()> body;
  };

  struct Ending {
    /// The signal that killed it, or else 0 and its exit status.
    int signal = 0;
    int status = 0;
  };

  /// Throws a UsageError if the program cannot be started.
  Process(const Spec& spec, const SignalInbox& inbox);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  /// Signals the whole group.
  void send(int signal) const;

  /// How the leader ended, if it has.
  std::optional<Ending> ending() const;

 private:
  pid_t id_ = -1;
  Descriptor lifeline_;
};

}  // namespace braid::detail
