#include <braid/base/choices.h>
#include <braid/base/error.h>
#include <braid/launch/launch.h>
#include <braid/train/commands.h>

#include "cli/commands.h"

namespace {

int run(int argc, char** argv) {
  CLI::App app("Distributed training of language models", "braid");
  app.require_subcommand(1);
  braid::cli::add_train(app);
  braid::cli::add_verify(app);
  braid::cli::add_plan(app);
  braid::cli::add_report(app);
  braid::cli::add_prepare(app);
  braid::cli::add_export(app);
  braid::cli::add_generate(app);
  braid::cli::add_launch(app, {argv, argv + argc});
  braid::cli::add_schedule(app);
  braid::cli::add_keys(app);
  app.set_version_flag("--version", braid::train::describe_build);

  if (argc > 1 && argv[1][0] != '-') {
    if (std::string_view(argv[1]).ends_with(".toml")) {
      throw braid::UsageError("a command must come before the job file, as in `braid train {}`", argv[1]);
    }
    std::vector<std::string> names;
    for (const CLI::App* command : app.get_subcommands(nullptr)) names.push_back(command->get_name());
    braid::detail::choose("command", argv[1], names);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::RuntimeError& error) {
    return error.get_exit_code();
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    return braid::report_failure(error);
  }
}
