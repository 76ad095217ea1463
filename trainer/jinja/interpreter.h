#pragma once

#include "jinja/syntax.h"

#include <ctime>

namespace braid::jinja {

/// Runs a template under the thread's `Budget`. Throws a UsageError that begins with the line.
Text interpret(const Block& statements, const Entries& variables, const std::tm& now, size_t longest_output);

}  // namespace braid::jinja
