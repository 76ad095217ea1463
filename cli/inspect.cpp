#include "commands.h"
#include "run/commands.h"

#include <memory>

namespace braid::cli {

void add_inspect(CLI::App& app) {
  const auto samples = std::make_shared<int64_t>(3);
  CLI::App* command =
      add_job_command(app, {.name = "inspect",
                            .help = "Show a job's samples and count its data, without training",
                            .check = [](const train::Config& /*config*/) {},
                            .run = [samples](const train::Config& config) { train::inspect(config, *samples); },
                            .ranks = [](const train::Config& /*config*/) { return 1; }});
  command->add_option("--samples", *samples, "How many samples to show (3)")->check(CLI::NonNegativeNumber);
}

}  // namespace braid::cli
