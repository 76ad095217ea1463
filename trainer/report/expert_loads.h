#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace braid::report {

/// The field of a line of metrics that maps each routed block's name to its experts' counts.
inline constexpr const char* kExpertLoadField = "expert_load";

/// A model with at most so many experts in all its blocks has each one's load written out as a number in every step.
inline constexpr int64_t kFewExperts = 256;

/// The tokens that have gone to each expert of each routed block in one step.
struct ExpertLoads {
  double step = 0;
  std::vector<std::pair<std::string, std::vector<double>>> blocks;
};

/// A heat map with a row for each block and a column for each expert, as HTML. Empty if there is no block.
std::string expert_loads_section(const ExpertLoads& loads);

}  // namespace braid::report
