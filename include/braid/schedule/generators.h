#pragma once

/// \file
/// The built-in pipeline schedules.

#include <braid/schedule/schedule.h>

#include <string>
#include <string_view>
#include <vector>

namespace braid::schedule {

/// The size of the pipeline that a schedule is generated for.
struct Shape {
  int ranks = 1;            ///< The number of ranks in the pipeline.
  int microbatches = 1;     ///< The number of microbatches in one step.
  int stages_per_rank = 0;  ///< 0 means 1 for GPipe, 1F1B and ZB-H1, and 2 for the other schedules.
};

/// The names of the schedules that `generate` makes.
std::vector<std::string> names();

/// Returns the compute actions of the schedule called `name`, in any letter case. `compile` adds the other actions.
/// Throws a UsageError for an unknown name, or a shape that this schedule cannot have.
Schedule generate(std::string_view name, Shape shape);

}  // namespace braid::schedule
