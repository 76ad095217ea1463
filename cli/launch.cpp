#include <braid/error.h>
#include <braid/launch/launch.h>

#include "commands.h"

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

namespace braid::cli {

void add_launch(CLI::App& app, const std::vector<std::string>& arguments) {
  struct LaunchOptions {
    int ranks = 0;
    std::vector<std::string> command;
  };
  const auto options = std::make_shared<LaunchOptions>();
  CLI::App* command = app.add_subcommand("launch", "Start ranks of your own program on this host");
  command->footer("Example: braid launch -n 4 -- ./my_trainer --epochs 3");
  command->add_option("-n,--ranks", options->ranks, "How many ranks to start")->required();
  command->add_option("program", options->command, "The program and its arguments, after --")->required();
  command->callback([options, arguments] {
    // CLI11 would take an argument like [a,b] for a list, and split it.
    const auto dashes = std::ranges::find(arguments, "--");
    if (arguments.end() - dashes < 2 || dashes[1] != options->command.front()) {
      throw UsageError("the program must come after --, as in: braid launch -n 2 -- {}", options->command.front());
    }
    const int status = launch(options->ranks, {dashes + 1, arguments.end()});
    if (status != 0) throw CLI::RuntimeError(status);
  });
}

}  // namespace braid::cli
