#include "launch/process.h"

#include <braid/error.h>

#include "support/openmp_note.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <filesystem>
#include <string_view>

namespace braid::detail {
namespace {

std::vector<std::string> environment_with(const std::map<std::string, std::string>& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!variables.contains(std::string(text.substr(0, text.find('='))))) entries.emplace_back(text);
  }
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::vector<char*> null_terminated(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  for (size_t i = 0; i < texts.size(); ++i) pointers[i] = texts[i].data();
  return pointers;
}

/// Has the kernel kill the calling process and its group when `parent` dies, and with it the other end of `lifeline`.
bool die_with(pid_t parent, int lifeline) {
  fcntl(lifeline, F_SETFD, 0);
  fcntl(lifeline, F_SETOWN, -getpid());
  fcntl(lifeline, F_SETSIG, SIGKILL);
  fcntl(lifeline, F_SETFL, O_ASYNC);
  // This covers the leader even if it closes descriptors that it does not know.
  return prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent;
}

}  // namespace

Process::Process(const Spec& spec, const SignalInbox& inbox) {
  auto command = spec.command;
  // Run under its real name, so that `ps` shows that and not "exe".
  if (std::error_code replaced; command[0] == "/proc/self/exe") {
    if (const auto path = std::filesystem::canonical(command[0], replaced); !replaced) command[0] = path;
  }
  auto environment = environment_with(spec.variables);
  const auto arguments = null_terminated(command);
  auto entries = null_terminated(environment);
  const pid_t parent = getpid();
  Pipe lifeline;
  Pipe diagnosis;

  id_ = fork();
  if (id_ < 0) throw Error("cannot start '{}': {}", command[0], system_reason());
  if (id_ == 0) {
    // Other threads may have held locks at the fork, so the child makes nothing but system calls until it execs.
    inbox.restore();
    // It leaves the terminal's foreground group, where `stty tostop` would stop it at its first line of output.
    std::signal(SIGTTOU, SIG_IGN);
    if (!spec.reads_input) {
      close(STDIN_FILENO);
      open("/dev/null", O_RDONLY);
    }
    if (setpgid(0, 0) == 0 && die_with(parent, lifeline.reader.get())) {
      if (spec.body) {
        close(lifeline.writer.release());
        close(diagnosis.writer.release());
        environ = entries.data();
        _exit(spec.body());
      }
      execvpe(arguments[0], arguments.data(), entries.data());
    }
    const int code = errno;
    [[maybe_unused]] const auto written = write(diagnosis.writer.get(), &code, sizeof code);
    _exit(1);
  }

  lifeline_ = std::move(lifeline.writer);
  close(diagnosis.writer.release());
  if (int code = 0; read(diagnosis.reader.get(), &code, sizeof code) == sizeof code) {
    waitpid(id_, nullptr, 0);
    const bool searched = code == ENOENT && command[0].find('/') == std::string::npos;
    throw UsageError("cannot start '{}': {}", command[0],
                     searched ? fmt::format("it is not on the PATH. For a file in this folder, write ./{}", command[0])
                              : system_reason(code));
  }
}

Process::~Process() {
  send(SIGKILL);
  waitpid(id_, nullptr, 0);
  remove_openmp_note(id_);
}

void Process::send(int signal) const {
  if (kill(-id_, signal) != 0) kill(id_, signal);
}

// The leader is not reaped until the end, so its number cannot pass to a stranger that `send` would then hit.
std::optional<Process::Ending> Process::ending() const {
  siginfo_t info{};
  if (waitid(P_PID, id_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) return std::nullopt;
  return info.si_code == CLD_EXITED ? Ending{.status = info.si_status} : Ending{.signal = info.si_status};
}

}  // namespace braid::detail
