#include "commands.h"
#include "run/commands.h"

namespace braid::cli {

void add_train(CLI::App& app) {
  add_job_command(app, {"train", "Train a model", train::check_local_run, train::train, /*saves=*/true});
}

}  // namespace braid::cli
