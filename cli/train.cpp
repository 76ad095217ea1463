#include <braid/base/cores.h>
#include <braid/base/place.h>
#include <braid/launch/launch.h>
#include <braid/train/commands.h>
#include <braid/train/config.h>
#include <braid/watch/monitor.h>

#include "cli/commands.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace braid::cli {
namespace {

/// Set for the ranks that a job command starts, whose restarts it sees to.
constexpr const char* kSupervised = "BRAID_SUPERVISED";

/// Skips the destructors of static objects, which threads that are stuck in a failed job may still use.
[[noreturn]] void end_rank(const std::exception& error) {
  static std::mutex first_to_come;
  first_to_come.lock();
  const int status = report_failure(error);
  detail::remove_openmp_note();
  std::_Exit(status);
}

/// Runs this process's rank. If the job fails while it is busy or stuck, it is ended from outside.
int run_rank(const std::function<void()>& run) {
  detail::Monitor::on_verdict([](const detail::Verdict& verdict) {
    std::thread([message = verdict.message()] {
      std::this_thread::sleep_for(std::chrono::milliseconds(1500));
      end_rank(Error("{}", message));
    }).detach();
  });
  try {
    run();
  } catch (const std::exception& error) {
    end_rank(error);
  }
  std::fflush(nullptr);
  return 0;
}

int run_job(const JobCommand& job, std::vector<std::string> arguments) {
  const train::Config config = train::load_config(arguments);
  const LaunchOptions options{.max_restarts = job.saves ? static_cast<int>(config.job.max_restarts) : 0,
                              .orderly_stop = job.saves};
  const detail::Starter starter = detail::starter();
  if (starter == detail::Starter::Nobody && config.ranks() > 1) {
    job.check(config);
    setenv(kSupervised, "1", /*replace=*/1);
    arguments.insert(arguments.begin(), {"/proc/self/exe", job.name});
    return launch(static_cast<int>(config.ranks()), arguments, options);
  }
  const auto rank = [&] {
    return run_rank([&] {
      if (starter == detail::Starter::Nobody) job.check(config);
      job.run(config);
    });
  };
  if (starter == detail::Starter::Torchrun && options.max_restarts > 0 && detail::variable("RANK") == "0") {
    fmt::print(stderr, "braid: job.max_restarts has no effect under torchrun, which has its own --max-restarts\n");
  }
  const bool restarts_itself =
      options.max_restarts > 0 && starter != detail::Starter::Torchrun && detail::variable(kSupervised).empty();
  // A lone process has a parent too, which can tell why it died.
  return starter == detail::Starter::Nobody || restarts_itself ? detail::supervise_self(rank, options) : rank();
}

}  // namespace

void add_job_command(CLI::App& app, const JobCommand& job) {
  CLI::App* command =
      app.add_subcommand(job.name, job.help + ": braid " + job.name + " JOB.toml [--section.key VALUE]...");
  command->allow_extras();
  command->footer([] { return "Keys, with their defaults:\n" + train::describe_keys(); });
  command->callback([=] {
    if (const int status = run_job(job, command->remaining())) throw CLI::RuntimeError(status);
  });
}

void add_train(CLI::App& app) {
  add_job_command(app, {"train", "Train a model", train::check_local_run, train::train, /*saves=*/true});
}

void add_verify(CLI::App& app) {
  add_job_command(app,
                  {"verify", "Compare a layout's gradients with one process's", train::check_local_job, train::verify});
}

}  // namespace braid::cli
