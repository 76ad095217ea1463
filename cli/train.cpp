#include <braid/launch/launch.h>
#include <braid/train/config.h>
#include <braid/train/train.h>

#include "cli/commands.h"

#include <string>
#include <vector>

namespace braid::cli {
namespace {

void run_train(std::vector<std::string> arguments) {
  const train::Config config = train::load_config(arguments);
  if (!launched()) train::check_local_job(config);
  if (launched() || config.ranks() == 1) return train::train(config);

  arguments.insert(arguments.begin(), {"/proc/self/exe", "train"});
  if (const int status = launch(static_cast<int>(config.ranks()), arguments)) throw CLI::RuntimeError(status);
}

}  // namespace

void add_train(CLI::App& app) {
  CLI::App* command = app.add_subcommand("train", "Train a model: braid train JOB.toml [--section.key VALUE]...");
  command->allow_extras();
  command->footer([] { return "Keys, with their defaults:\n" + train::describe_keys(); });
  command->callback([command] { run_train(command->remaining()); });
}

}  // namespace braid::cli
