#pragma once

// toml++ without its assumptions. A broken table header violates one, on its way to the right error message.

#define TOML_ASSERT(condition) static_assert(true)
#define __builtin_assume(...) static_assert(true)  // NOLINT(bugprone-reserved-identifier,readability-identifier-naming)
#include <toml++/toml.h>
#undef __builtin_assume
