#include <braid/error.h>
#include <braid/launch/program.h>

#include "commands.h"
#include "run/commands.h"
#include "support/choices.h"
#include "support/console.h"
#include "support/openmp_note.h"

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <sstream>

namespace {

/// The folder that holds the installation's bin/, and so the folder for CMAKE_PREFIX_PATH.
std::filesystem::path cmake_prefix() {
  const std::filesystem::path prefix = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  if (std::filesystem::exists(prefix / "include/braid")) return prefix;
  throw braid::UsageError(
      "this braid is not installed, so it has no CMake package. Run `cmake --install {} --prefix FOLDER`, and then "
      "FOLDER/bin/braid",
      prefix.string());
}

int run(int argc, char** argv) {
  CLI::App app("Distributed training of language models", "braid");
  app.require_subcommand(1);
  braid::cli::add_train(app);
  braid::cli::add_evaluate(app);
  braid::cli::add_inspect(app);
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
  app.add_flag_callback(
         "--cmake-prefix", [] { throw CLI::CallForVersion(cmake_prefix().string(), 0); },
         "Print the folder of the installed library and its CMake package, for CMAKE_PREFIX_PATH, and exit")
      ->trigger_on_parse();
  // Its output is all that it makes, so it ends with its reader.
  app.get_subcommand("generate")->preparse_callback([](size_t /*arguments*/) { std::signal(SIGPIPE, SIG_DFL); });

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
    std::ostringstream help;
    std::ostringstream complaint;
    const int status = app.exit(error, help, complaint);
    braid::detail::say("{}", help.str());
    std::fputs(braid::detail::printable(complaint.str()).c_str(), stderr);
    return status == 0 ? 0 : 2;
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  const int status = braid::run_program([=] { return run(argc, argv); });
#ifdef BRAID_SANITIZED  // The leak check runs at exit.
  return status;
#else
  // LibTorch's static destructors only free memory, and would take a quarter of a short command's time.
  std::fflush(nullptr);
  braid::detail::remove_openmp_note();
  std::_Exit(status);
#endif
}
