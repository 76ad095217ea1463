#pragma once

#include <braid/comm/group.h>

#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace braid {

/// A group's ranks arranged as a grid with named axes. The last axis is innermost: its ranks are neighbours.
/// Copies share their groups.
class Mesh {
 public:
  struct Axis {
    std::string name;
    int size = 1;
  };

  /// One rank, and no axes.
  Mesh() : Mesh(Group(), {}) {}

  /// A blocking collective of `world`, whose size must be the product of the axes' sizes.
  Mesh(Group world, std::vector<Axis> axes);

  const Group& world() const { return world_; }
  const std::vector<Axis>& axes() const { return axes_; }

  /// The ranks that differ from this one along `axis` only, as a group named after the axis. Its rank is this rank's
  /// coordinate.
  Group operator[](std::string_view axis) const;

  /// The ranks that differ from this one along `axes` only, which are given in the mesh's order, as one group named
  /// like "dp+tp". The first request for several axes is a blocking collective of the world.
  Group operator[](std::initializer_list<std::string_view> axes) const;

 private:
  Group along(const std::vector<std::string_view>& names) const;

  Group world_;
  std::vector<Axis> axes_;
  std::shared_ptr<std::map<std::string, Group>> groups_;
};

}  // namespace braid
