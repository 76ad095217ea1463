#pragma once

#include "config/config.h"
#include "support/paths.h"

#include <CLI/CLI.hpp>

#include <array>
#include <functional>
#include <string>
#include <vector>

/// Each function adds one subcommand. A subcommand fails by throwing: a UsageError gives exit status 2, a
/// CLI::RuntimeError its own status without a message, and anything else 1.
namespace braid::cli {

/// A command that takes a job's keys. It does `check` once, and then `run` on each of the job's ranks.
struct JobCommand {
  std::string name;
  std::string help;
  std::function<void(const train::Config&)> check;
  std::function<void(const train::Config&)> run;
  bool saves = false;  ///< Whether it can be stopped and restarted.
  std::function<int64_t(const train::Config&)> ranks = &train::Config::ranks;
  std::vector<std::array<std::string, 3>> aliases;  ///< An option, the key that it sets, and its help.
};

/// Adds an option whose values are paths. A shell leaves their `~` in quotes and after `=`, so this expands it.
template <typename Target>
CLI::Option* add_path(CLI::App& command, const std::string& name, Target& target, const std::string& help) {
  return command.add_option(name, target, help)->transform([](const std::string& path) {
    return detail::expand_home(path).string();
  });
}

inline CLI::Option* add_revision(CLI::App& command) {
  return command.add_option("--revision")->description("The branch, tag or commit of a name on the hub (main)");
}

CLI::App* add_job_command(CLI::App& app, const JobCommand& job);

/// `arguments` is the whole command line, from which the launched program gets its own untouched.
void add_launch(CLI::App& app, const std::vector<std::string>& arguments);
void add_evaluate(CLI::App& app);
void add_export(CLI::App& app);
void add_generate(CLI::App& app);
void add_inspect(CLI::App& app);
void add_keys(CLI::App& app);
void add_plan(CLI::App& app);
void add_prepare(CLI::App& app);
void add_report(CLI::App& app);
void add_schedule(CLI::App& app);
void add_train(CLI::App& app);
void add_verify(CLI::App& app);

}  // namespace braid::cli
