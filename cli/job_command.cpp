#include <braid/launch/launch.h>

#include "commands.h"
#include "config/config.h"
#include "launch/failure.h"
#include "monitor/monitor.h"
#include "monitor/reports.h"
#include "run/commands.h"
#include "support/console.h"
#include "support/cores.h"
#include "support/place.h"
#include "support/unfinished.h"

#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace braid::cli {
namespace {

/// Skips the destructors of static objects, which threads that are stuck in a failed job may still use.
[[noreturn]] void end_rank(const std::exception& error) {
  static std::mutex first_to_come;
  first_to_come.lock();
  const int status = report_failure(error);
  detail::remove_openmp_note();
  std::_Exit(status);
}

/// Runs this process's rank. If the job fails while it is busy or stuck, it is ended from outside.
void run_rank(const std::function<void()>& run) {
  detail::Monitor::on_verdict([](const detail::Verdict& verdict) {
    std::thread([message = verdict.message()] {
      // A cluster's launcher kills all ranks when the first has ended, and so the one with the message must be that.
      const bool hurries = detail::variable(detail::kLauncherVariable).empty() && detail::Monitor::current()->speaks();
      if (!hurries) std::this_thread::sleep_for(std::chrono::milliseconds(1500));
      end_rank(Error("{}", message));
    }).detach();
  });
  try {
    run();
  } catch (const std::exception& error) {
    end_rank(error);
  }
  detail::write_output("");  // A copy of the launcher ends without flushing stdio.
  detail::remove_openmp_note();
}

/// Ranks print for themselves, so each checks its own output, once nothing can be lost by failing.
int check_output_of_rank() {
  try {
    detail::check_output();
    return 0;
  } catch (const Error& error) {
    return detail::report_late_failure(error);
  }
}

int run_job(const JobCommand& job, const std::vector<std::string>& arguments) {
  if (job.saves) {
    detail::accept_ctrl_c();
    detail::Unfinished::remove_on_stop_signals();
  }
  const train::Config config = train::load_config(arguments);
  const LaunchOptions options{.max_restarts = job.saves ? static_cast<int>(config.job.max_restarts) : 0,
                              .orderly_stop = job.saves};
  const auto rank = [&] {
    if (job.saves) detail::treat_output_as_log();
    run_rank([&] { job.run(config); });
    return check_output_of_rank();
  };
  if (!launched()) {
    // In a copy too, since the ranks must be copies of a process that has not yet started threads or CUDA.
    const auto check = [&] {
      run_rank([&] { job.check(config); });
      return job.saves ? 0 : check_output_of_rank();
    };
    const int refusal = detail::launch_copies(1, check, {});
    return refusal != 0 ? refusal : detail::launch_copies(static_cast<int>(job.ranks(config)), rank, options);
  }
  if (options.max_restarts == 0) return rank();
  if (detail::starter() != detail::Starter::Torchrun) return detail::supervise_self(rank, options);
  if (detail::variable("RANK") == "0") {
    detail::notice("job.max_restarts has no effect under torchrun, which has its own --max-restarts");
  }
  return rank();
}

}  // namespace

CLI::App* add_job_command(CLI::App& app, const JobCommand& job) {
  CLI::App* command =
      app.add_subcommand(job.name, job.help + ": braid " + job.name + " JOB.toml [--section.key VALUE]...");
  command->allow_extras();
  command->footer([] {
    return "torchtitan's job files and options work too. Keys, with their defaults:\n" + train::describe_keys();
  });
  for (const auto& [option, key, help] : job.aliases) command->add_option(option)->description(help);
  command->callback([=] {
    std::vector<std::string> arguments = command->remaining();
    for (const auto& [option, key, help] : job.aliases) {
      for (const std::string& value : command->get_option(option)->results())
        arguments.push_back(fmt::format("--{}={}", key, value));
    }
    if (const int status = run_job(job, arguments)) throw CLI::RuntimeError(status);
  });
  return command;
}

void add_keys(CLI::App& app) {
  app.add_subcommand("keys", "Print the reference of a job's keys, as Markdown")->callback([] {
    detail::say("{}", train::keys_as_markdown());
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
