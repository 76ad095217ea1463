#pragma once

#include <exception>

namespace braid::detail {

/// Tells the job's other ranks of this rank's `error`, and waits for the diagnosis, which `report_failure` then shows.
void raise_failure(const std::exception& error);

/// Does what `report_failure` does, for an error that came after this rank's work was done. The job exits with 1, but
/// the launcher neither stops the other ranks nor starts them again.
int report_late_failure(const std::exception& error);

/// For std::set_terminate: reports the exception that no thread has caught, and ends the process.
[[noreturn]] void report_uncaught_error();

}  // namespace braid::detail
