#pragma once

#include <CLI/CLI.hpp>

#include <string>
#include <vector>

/// Each function adds one subcommand. A subcommand fails by throwing: a UsageError gives exit status 2, a
/// CLI::RuntimeError its own status without a message, and anything else 1.
namespace braid::cli {

/// `arguments` is the whole command line, from which the launched program gets its own untouched.
void add_launch(CLI::App& app, const std::vector<std::string>& arguments);
void add_export(CLI::App& app);
void add_generate(CLI::App& app);
void add_prepare(CLI::App& app);
void add_schedule(CLI::App& app);
void add_train(CLI::App& app);
void add_verify(CLI::App& app);

}  // namespace braid::cli
