#pragma once

#include "report/run.h"

#include <string>
#include <vector>

namespace braid::report {

/// One HTML page with the runs' curves laid over each other. It has no script, and loads nothing.
std::string page(const std::vector<Run>& runs);

/// Creates `file`, or replaces a page that braid wrote, so that a failed write leaves the old page. Throws a UsageError
/// if the file holds anything else.
void write_page(const std::filesystem::path& file, const std::string& html);

}  // namespace braid::report
