#include "commands.h"
#include "job/read_config.h"
#include "support/console.h"

namespace braid::cli {

void add_keys(CLI::App& app) {
  app.add_subcommand("keys", "Print the reference of a job's keys, as Markdown")->callback([] {
    detail::say("{}", train::keys_as_markdown(train::model_choices()));
  });
}

}  // namespace braid::cli
