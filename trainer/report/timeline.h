#pragma once

#include "report/trace.h"

#include <string>

namespace braid::report {

/// As HTML: the ranks of one pipeline as they were measured, the schedule as the simulator runs it with the measured
/// times of computation alone, and how each rank's time splits.
std::string timeline_section(const Trace& trace);

}  // namespace braid::report
