#include <braid/comm/mesh.h>
#include <braid/error.h>

#include "support/choices.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

namespace braid {

Mesh::Mesh(Group world, std::vector<Axis> axes)
    : world_(std::move(world)), axes_(std::move(axes)), groups_(std::make_shared<std::map<std::string, Group>>()) {
  double product = 1;
  std::vector<std::string> factors;
  for (const Axis& axis : axes_) {
    if (axis.size < 1) throw UsageError("mesh axis '{}' has size {}, but needs at least 1", axis.name, axis.size);
    if (std::count_if(axes_.begin(), axes_.end(), [&](const Axis& other) { return other.name == axis.name; }) > 1) {
      throw UsageError("the mesh has two axes named '{}'", axis.name);
    }
    product *= axis.size;
    factors.push_back(fmt::format("{} {}", axis.name, axis.size));
  }
  if (product != world_.size()) {
    throw UsageError("the mesh is {} = {:.0f} ranks, but group '{}' has {}",
                     factors.empty() ? "no axes" : fmt::to_string(fmt::join(factors, " x ")), product, world_.name(),
                     world_.size());
  }
  for (const Axis& axis : axes_) along({axis.name});
}

Group Mesh::operator[](std::string_view axis) const { return along({axis}); }

Group Mesh::operator[](std::initializer_list<std::string_view> axes) const { return along(axes); }

Group Mesh::along(const std::vector<std::string_view>& names) const {
  const std::string name = fmt::to_string(fmt::join(names, "+"));
  if (const auto found = groups_->find(name); found != groups_->end()) return found->second;

  std::vector<std::string> known;
  for (const Axis& axis : axes_) known.push_back(axis.name);
  for (const auto given : names) {
    if (std::ranges::find(known, given) != known.end()) continue;
    throw UsageError("the mesh has no axis '{}'; {}", given,
                     known.empty() ? "it has none at all" : detail::suggest(given, known));
  }

  // The ranks of one group are those with equal coordinates on all the other axes.
  int color = 0;
  int stride = world_.size();
  size_t matched = 0;
  for (const Axis& axis : axes_) {
    stride /= axis.size;
    if (matched < names.size() && names[matched] == axis.name) {
      ++matched;
    } else {
      color = (color * axis.size) + (world_.rank() / stride % axis.size);
    }
  }
  if (matched != names.size()) {
    throw UsageError("mesh axes {} must be distinct, and in the mesh's order: {}", fmt::join(names, ", "),
                     fmt::join(known, ", "));
  }
  return (*groups_)[name] = world_.split(color, name);
}

}  // namespace braid
