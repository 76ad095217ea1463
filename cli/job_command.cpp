#include <braid/launch/program.h>

#include "commands.h"
#include "job/read_config.h"
#include "support/console.h"
#include "support/signals.h"
#include "support/unfinished.h"

#include <string>
#include <vector>

namespace braid::cli {
namespace {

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
    job.run(config);
  };
  return fork_ranks(static_cast<int>(job.ranks(config)), rank, options, [&] { job.check(config); });
}

}  // namespace

CLI::App* add_job_command(CLI::App& app, const JobCommand& job) {
  CLI::App* command =
      app.add_subcommand(job.name, job.help + ": braid " + job.name + " JOB.toml [--section.key VALUE]...");
  command->allow_extras();
  command->footer([] {
    return "torchtitan's job files and options work too. Keys, with their defaults:\n" +
           train::describe_keys(train::model_choices());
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

}  // namespace braid::cli
