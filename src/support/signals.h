#pragma once

#include <atomic>
#include <chrono>
#include <csignal>
#include <vector>

namespace braid::detail {

/// Set by a program that saves before it stops. Whoever has sent the signal may not wait long, so the monitor then
/// gives a silent rank up sooner.
inline std::atomic<bool> stop_signal_came = false;

/// The signals by which a user, a terminal, a scheduler or a limit ends a process, and which it can catch. Apart from
/// SIGINT and SIGTERM, those are left out that were ignored (as SIGHUP is under nohup) or handled at the first call.
const std::vector<int>& stop_signals();

/// Has `handler` called for `signal`, and the system calls that it interrupts restarted.
void handle_signal(int signal, void (*handler)(int, siginfo_t*, void*));

/// Stops ignoring SIGINT, which a process inherits from a script that starts it in the background.
void accept_ctrl_c();

/// Within this time, two SIGINTs from one sender are one Ctrl-C.
constexpr std::chrono::milliseconds kInterruptEchoTime{50};

/// For a handler of SIGINT: whether this one only repeats the last. One Ctrl-C arrives twice when a wrapper passes on
/// what the terminal has sent to the whole process group, or signals both its child and the group, as `timeout` does.
bool is_interrupt_echo(const siginfo_t& interrupt);

}  // namespace braid::detail
