#include "pipeline/ties.h"

#include <braid/error.h>

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <sstream>

namespace braid::detail {

void tie_across_ranks(const Parameters& parameters, const Group& group) {
  std::string listing;
  for (const Parameter& parameter : parameters) {
    listing += fmt::format("{}\n{}\n", parameter.name(), parameter.shape().vec());
  }

  struct Holders {
    std::string shape;
    std::vector<int> ranks;
  };
  std::map<std::string, Holders> by_name;
  const std::vector<std::string> listings = group.all_gather_text(listing);
  for (int rank = 0; rank < group.size(); ++rank) {
    std::istringstream lines(listings[rank]);
    for (std::string name, shape; std::getline(lines, name) && std::getline(lines, shape);) {
      Holders& holders = by_name.try_emplace(name, Holders{.shape = shape}).first->second;
      if (!holders.ranks.empty() && holders.ranks.back() == rank) {
        throw UsageError("rank {} has two parameters named '{}'; to tie them, give both modules the same tensor", rank,
                         name);
      }
      if (holders.shape != shape) {
        throw UsageError("tied parameter '{}' has shape {} on rank {}, but {} on rank {}", name, holders.shape,
                         holders.ranks[0], shape, rank);
      }
      holders.ranks.push_back(rank);
    }
  }

  std::map<std::vector<int>, std::vector<std::string>> by_ranks;
  for (const auto& [name, holders] : by_name) {
    if (holders.ranks.size() > 1) by_ranks[holders.ranks].push_back(name);
  }
  for (const auto& [ranks, names] : by_ranks) {
    const bool holds = std::ranges::binary_search(ranks, group.rank());
    const Group tie = group.split(holds ? 0 : 1 + group.rank(), group.name());
    if (!holds) continue;
    Tensors values;
    for (const std::string& name : names) {
      const Parameter& parameter = *std::ranges::find(parameters, name, &Parameter::name);
      parameter.place({.group = tie, .partial = true});
      values.push_back(parameter.local());
    }
    tie.broadcast(values, 0).wait();
  }
}

}  // namespace braid::detail
