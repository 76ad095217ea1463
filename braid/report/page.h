#pragma once

#include <braid/report/run.h>

#include <string>
#include <vector>

namespace braid::report {

/// One HTML page with the runs' curves laid over each other. It has no script, and loads nothing.
std::string page(const std::vector<Run>& runs);

}  // namespace braid::report
