#pragma once

#include <functional>

namespace braid::detail {

/// Runs `body` as the whole of a program, and returns the status to exit with.
///
/// A write to a closed pipe or past `ulimit -f` then fails, and does not kill the process. A stop signal removes the
/// `Unfinished` files. Standard input, output or error that was closed stays unusable, and no file takes its place. An
/// error that no thread catches, and a failed write to standard output, each end in one message.
int run_program(const std::function<int()>& body);

}  // namespace braid::detail
