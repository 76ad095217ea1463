#include <braid/launch/launch.h>
#include <braid/train/commands.h>
#include <braid/train/config.h>

#include "cli/commands.h"

#include <string>
#include <vector>

namespace braid::cli {
namespace {

using JobAction = void (*)(const train::Config&);

/// A command that `check`s a job, and then does `run` on each of its ranks.
void add_job_command(CLI::App& app, const std::string& name, const std::string& help, JobAction check, JobAction run) {
  CLI::App* command = app.add_subcommand(name, help + ": braid " + name + " JOB.toml [--section.key VALUE]...");
  command->allow_extras();
  command->footer([] { return "Keys, with their defaults:\n" + train::describe_keys(); });
  command->callback([=] {
    std::vector<std::string> arguments = command->remaining();
    const train::Config config = train::load_config(arguments);
    if (!launched()) check(config);
    if (launched() || config.ranks() == 1) return run(config);

    arguments.insert(arguments.begin(), {"/proc/self/exe", name});
    if (const int status = launch(static_cast<int>(config.ranks()), arguments)) throw CLI::RuntimeError(status);
  });
}

}  // namespace

void add_train(CLI::App& app) { add_job_command(app, "train", "Train a model", train::check_local_run, train::train); }

void add_verify(CLI::App& app) {
  add_job_command(app, "verify", "Compare a layout's gradients with one process's", train::check_local_job,
                  train::verify);
}

}  // namespace braid::cli
