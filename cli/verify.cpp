#include "commands.h"
#include "run/commands.h"

namespace braid::cli {

void add_verify(CLI::App& app) {
  add_job_command(app,
                  {"verify", "Compare a layout's gradients with one process's", train::check_local_job, train::verify});
}

}  // namespace braid::cli
