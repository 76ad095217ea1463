#include "commands.h"
#include "run/commands.h"

namespace braid::cli {

void add_evaluate(CLI::App& app) {
  const auto as_json = std::make_shared<bool>(false);
  CLI::App* command = add_job_command(
      app, {.name = "evaluate",
            .help = "Compute the validation losses of a run or a model, without training",
            .check = train::check_local_evaluation,
            .run = [as_json](const train::Config& config) { train::evaluate(config, *as_json); },
            .aliases = {{"--checkpoint", "evaluate.checkpoint", "The checkpoint, in place of the run's newest"}}});
  command->add_flag("--json", *as_json, "Print the losses as JSON");
}

}  // namespace braid::cli
