#include "commands.h"
#include "plan/command.h"

#include <memory>

namespace braid::cli {

void add_plan(CLI::App& app) {
  const auto as_json = std::make_shared<bool>(false);
  CLI::App* command =
      add_job_command(app, {.name = "plan",
                            .help = "Rank the layouts by predicted speed and memory",
                            .check = train::check_plan,
                            .run = [as_json](const train::Config& config) { train::plan(config, *as_json); },
                            .ranks = train::ranks_to_plan_with,
                            .aliases = {{"--ranks", "parallel.auto", "How many ranks to plan for"},
                                        {"--memory", "plan.memory", "The most that a rank may take, as in 16GB"},
                                        {"--hardware", "plan.hardware", "A hardware file, in place of measuring"}}});
  command->add_flag("--json", *as_json, "Print the predictions as JSON");
}

}  // namespace braid::cli
