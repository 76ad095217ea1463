#include "pipeline/ties.h"

#include <braid/error.h>

#include "nn/parameter_state.h"
#include "nn/residence.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>

namespace braid::detail {
namespace {

/// What one rank says of its copy of a tensor.
struct Copy {
  std::string box;  ///< The shape, this rank's part of it and the dtype, in words.
  bool is_buffer = false;
  bool own = false;
  bool tied_on_purpose = false;
  Residence residence = Residence::Everywhere;
  int rank = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Copy, box, is_buffer, own, tied_on_purpose, residence, rank)

using CopiesByName = std::map<std::string, std::vector<Copy>>;

bool is_listed(const Ownership::Member& member) {
  return member.own || state_of(member.tensor).residence == Residence::Here;
}

CopiesByName list_copies(const Ownership& ownership, const Group& group) {
  std::vector<std::pair<std::string, Copy>> own;
  for (const Ownership::Member& member : ownership.members()) {
    if (!is_listed(member)) continue;
    const Parameter& tensor = member.tensor;
    std::string box = fmt::format("shape {}", tensor.shape().vec());
    if (tensor.local().sizes() != tensor.shape()) box += fmt::format(", cut to {}", tensor.local().sizes().vec());
    box += fmt::format(" ({})", c10::toString(tensor.local().scalar_type()));
    own.emplace_back(tensor.name(), Copy{box, member.is_buffer, member.own, ownership.is_tied_on_purpose(member),
                                         state_of(tensor).residence, group.rank()});
  }
  CopiesByName copies;
  for (const std::string& listing : group.all_gather_text(nlohmann::json(own).dump())) {
    for (auto& [name, copy] : nlohmann::json::parse(listing).get<decltype(own)>())
      copies[name].push_back(std::move(copy));
  }
  return copies;
}

/// The copy that has the current value, if any of the copies lacks it.
const Copy* source_of(const std::string& name, const std::vector<Copy>& copies) {
  const auto source = std::ranges::find(copies, Residence::Here, &Copy::residence);
  for (const Copy& copy : copies) {
    if (copy.residence != Residence::Elsewhere) continue;
    if (source != copies.end() && source->box == copy.box) continue;
    throw UsageError(
        "an earlier pipeline has trained '{}' on another rank, and this pipeline cannot fetch it for rank {}; keep the "
        "stages on their ranks, or build the model again and fill it with braid::gather_model or from a checkpoint",
        name, copy.rank);
  }
  return source == copies.end() ? nullptr : &*source;
}

/// The ranks whose stages hold the parameter.
std::vector<int> holders_of(const std::string& name, const std::vector<Copy>& copies) {
  std::vector<int> ranks;
  const Copy* first = nullptr;
  const Copy* namesake = nullptr;  // A copy that has this name by its place in its own layer.
  for (const Copy& copy : copies) {
    if (!copy.own || copy.is_buffer) continue;
    if ((!ranks.empty() && ranks.back() == copy.rank) || (namesake != nullptr && !copy.tied_on_purpose)) {
      throw UsageError(
          "two parameters are named '{}', the second on rank {}; rename a layer or, to tie them, give both modules the "
          "same tensor",
          name, copy.rank);
    }
    if (first != nullptr && first->box != copy.box) {
      throw UsageError("tied parameter '{}' has {} on rank {}, but {} on rank {}", name, first->box, first->rank,
                       copy.box, copy.rank);
    }
    if (first == nullptr) first = &copy;
    if (!copy.tied_on_purpose) namesake = &copy;
    ranks.push_back(copy.rank);
  }
  return ranks;
}

void fetch(const Parameter& tensor, const std::vector<Copy>& copies, const Copy& source, const Group& group) {
  for (const Copy& copy : copies) {
    if (copy.residence != Residence::Elsewhere) continue;
    if (group.rank() == source.rank) group.send(tensor.local(), copy.rank).wait();
    if (group.rank() != copy.rank) continue;
    reveal(tensor);
    group.recv(tensor.local().variable_data(), source.rank).wait();
    state_of(tensor).has_value = true;
  }
}

}  // namespace

std::optional<std::vector<Ownership::Member>> connect_parameters(const Ownership& ownership, const Group& group,
                                                                 bool trains, TieGroups& groups) {
  std::optional<std::vector<Ownership::Member>> fetched;
  const CopiesByName all = list_copies(ownership, group);
  std::map<std::vector<int>, std::vector<std::string>> tied;
  for (const auto& [name, copies] : all) {
    source_of(name, copies);  // Every rank throws before any has begun to send.
    if (std::ranges::count(copies, Residence::Elsewhere, &Copy::residence) > 0) fetched.emplace();
    if (std::vector<int> ranks = holders_of(name, copies); ranks.size() > 1) tied[std::move(ranks)].push_back(name);
  }

  std::map<std::string, Parameter> listed;
  for (const Ownership::Member& member : ownership.members()) {
    if (is_listed(member)) listed.emplace(member.tensor.name(), member.tensor);
    if (member.own && state_of(member.tensor).residence == Residence::Elsewhere) fetched->push_back(member);
    if (!trains) continue;
    if (const auto tie = std::exchange(state_of(member.tensor).tie, {})) remove_placement(member.tensor, *tie);
  }
  for (const auto& [name, tensor] : listed) {
    if (const Copy* source = source_of(name, all.at(name))) fetch(tensor, all.at(name), *source, group);
  }

  for (const auto& [ranks, names] : tied) {
    const bool holds = std::ranges::binary_search(ranks, group.rank());
    const auto [tie, is_new] = groups.try_emplace(ranks);
    if (is_new) tie->second = group.split(holds ? 0 : 1 + group.rank(), group.name());
    if (!holds) continue;
    Tensors values;
    for (const std::string& name : names) {
      const Parameter& parameter = listed.at(name);
      if (trains) add_placement(parameter, {.group = state_of(parameter).tie.emplace(tie->second), .partial = true});
      values.push_back(parameter.local());
    }
    tie->second.broadcast(values, 0).wait();
  }
  return fetched;
}

}  // namespace braid::detail
