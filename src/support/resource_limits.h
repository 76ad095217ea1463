#pragma once

// The limits that `ulimit` sets. A job either runs within them, or fails with a message that names the one it met.

#include <string>

namespace braid::detail {

/// Raises the soft limit on open files to the hard one. The soft limit only protects programs that call select().
void raise_open_file_limit();

/// Whether address space (`ulimit -v`) or data (`ulimit -d`) is limited, so that memory counts even if it is untouched.
bool memory_is_limited();

/// `message`, followed by those limits on memory and threads that someone has lowered. For a failure without a cause.
std::string with_tight_limits(const std::string& message);

/// `message`, followed by the limit that is behind the system error in it, if any. It goes by the system's words, since
/// those are all that LibTorch, Gloo and the standard library pass on.
std::string with_limit_named(std::string message);

/// Each throws a UsageError that names the limit, unless this process can have `count` more. They come before calls
/// into libraries that abort, or blame something else, when they run short.
void require_open_files(int count);
void require_threads(int count);

}  // namespace braid::detail
