#pragma once

#include <braid/schedule/schedule.h>

#include <string>
#include <string_view>
#include <vector>

namespace braid::schedule {

struct Shape {
  int ranks = 1;
  int microbatches = 1;
  int stages_per_rank = 0;  ///< 0 for what the schedule needs: 1 for GPipe, 1F1B and ZB-H1, otherwise 2
};

/// The names that `generate` knows.
std::vector<std::string> names();

/// The compute actions of the schedule called `name`, in any letter case; `compile` adds the others.
/// Throws a UsageError for an unknown name, or a shape that this schedule cannot have.
Schedule generate(std::string_view name, Shape shape);

}  // namespace braid::schedule
