#pragma once

#include <CLI/CLI.hpp>

/// Each function adds one subcommand. A subcommand fails by throwing: a UsageError gives exit status 2, a
/// CLI::RuntimeError its own status without a message, and anything else 1.
namespace braid::cli {}  // namespace braid::cli
