#pragma once

/// \file
/// Schedules as CSV files, in the form that PyTorch reads and writes.

#include <braid/schedule/schedule.h>

#include <filesystem>
#include <string>
#include <string_view>

namespace braid::schedule {

/// Reads a schedule in PyTorch's CSV form, a line for each rank and a cell for each action, and checks the schedule.
/// Transfers that PyTorch can run but that could block under the rules of `check` are left out, for `compile` to place.
/// Throws a UsageError that names the file, line and column, both for a bad cell and for an action that cannot run.
Schedule read_csv(const std::filesystem::path& path);

/// Does what `read_csv` does, for a text in memory. Error messages call the text `source_name`.
Schedule parse_csv(std::string_view text, std::string_view source_name);

/// Returns the schedule in the CSV form that `read_csv` and PyTorch read.
std::string to_csv(const Schedule& schedule);

}  // namespace braid::schedule
