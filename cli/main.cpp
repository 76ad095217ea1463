#include <braid/base/error.h>

#include "cli/commands.h"

#include <cstdio>

namespace {

int report(const char* message, int status) {
  std::fprintf(stderr, "braid: %s\n", message);
  return status;
}

int run(int argc, char** argv) {
  CLI::App app("Distributed training of language models", "braid");
  app.require_subcommand(1);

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
  } catch (const braid::UsageError& error) {
    return report(error.what(), 2);
  } catch (const std::exception& error) {
    return report(error.what(), 1);
  }
}
