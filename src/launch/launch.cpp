#include <braid/launch/launch.h>

#include "launch/attempt.h"
#include "launch/copies.h"
#include "support/console.h"
#include "support/cores.h"
#include "support/network.h"
#include "support/openmp_note.h"
#include "support/place.h"
#include "support/signals.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdio>
#include <thread>

namespace braid {
namespace {

using detail::Process;

/// A free port on loopback. It is bound but not listened on, so rank 0 can take it and the kernel gives it to nobody
/// else.
detail::Descriptor reserve_port() {
  detail::Descriptor reservation(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const detail::Addresses loopback = detail::resolve("127.0.0.1", 0);
  const int yes = 1;
  if (bind(reservation.get(), loopback->ai_addr, loopback->ai_addrlen) != 0 ||
      setsockopt(reservation.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0) {
    throw Error("cannot find a free port on 127.0.0.1: {}", detail::system_reason());
  }
  return reservation;
}

std::vector<Process::Spec> local_ranks(int ranks, Process::Spec spec, const detail::Descriptor& port) {
  constexpr int kMostRanks = 512;
  if (ranks < 1 || ranks > kMostRanks) {
    throw UsageError("cannot launch {} ranks: one host takes from 1 to {}", ranks, kMostRanks);
  }
  spec.variables.insert({{"WORLD_SIZE", std::to_string(ranks)},
                         {"LOCAL_WORLD_SIZE", std::to_string(ranks)},
                         {"MASTER_ADDR", "127.0.0.1"},
                         {"MASTER_PORT", port ? std::to_string(detail::bound_to(port).second) : ""},
                         {"TORCHELASTIC_USE_AGENT_STORE", "False"}});
  std::vector<Process::Spec> specs;
  for (int rank = 0; rank < ranks; ++rank) {
    spec.variables["RANK"] = spec.variables["LOCAL_RANK"] = std::to_string(rank);
    // The ranks are not in the terminal's foreground group, so reading from it would stop them.
    spec.reads_input = rank == 0 && isatty(STDIN_FILENO) == 0;
    specs.push_back(spec);
  }
  return specs;
}

int run_attempts(std::vector<Process::Spec> ranks, int first_rank, const LaunchOptions& options,
                 std::chrono::seconds pause) {
  detail::remove_openmp_note();
  if (options.orderly_stop) detail::accept_ctrl_c();
  const detail::SignalInbox signals;
  for (int restart = 1;; ++restart) {
    std::fflush(nullptr);
    {
      detail::Attempt attempt(ranks, first_rank, signals, options.orderly_stop);
      const int status = attempt.supervise();
      if (status != 1 || attempt.is_last() || restart > options.max_restarts) return status;
    }
    if (first_rank == 0) detail::notice("restart {} of {}", restart, options.max_restarts);
    std::this_thread::sleep_for(pause);
    if (pause.count() > 0) ranks.front().variables[detail::kRestartVariable] = "1";
  }
}

}  // namespace

int launch(int ranks, const std::vector<std::string>& command, const LaunchOptions& options) {
  if (command.empty() || command[0].empty()) throw UsageError("there is no program to launch");
  Process::Spec spec{.command = command};
  if (detail::variable("OMP_NUM_THREADS").empty()) {
    spec.variables["OMP_NUM_THREADS"] = std::to_string(std::max(1, detail::usable_cores() / std::max(ranks, 1)));
  }
  const detail::Descriptor port = reserve_port();
  return run_attempts(local_ranks(ranks, spec, port), 0, options, {});
}

int detail::launch_copies(int ranks, const std::function<int()>& body, const LaunchOptions& options) {
  const Descriptor port = ranks > 1 ? reserve_port() : Descriptor();
  return run_attempts(local_ranks(ranks, {.command = {"a rank"}, .body = body}, port), 0, options, {});
}

int launch(int ranks, const std::vector<std::string>& command) { return launch(ranks, command, {}); }

int detail::supervise_self(const std::function<int()>& body, const LaunchOptions& options) {
  // By then the job's other ranks have ended too, unless they are saving.
  constexpr std::chrono::seconds kPauseAmongOthers{4};
  return run_attempts({{.command = {"a rank"}, .body = body}}, Place::from_environment().rank, options,
                      kPauseAmongOthers);
}

bool launched() { return detail::starter() != detail::Starter::Nobody; }

}  // namespace braid
