#pragma once

/// \file
/// Ranks as a grid, for a job that combines several kinds of parallelism.

#include <braid/comm/group.h>

#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace braid {

/// A group's ranks arranged as a grid with named axes, like PyTorch's `DeviceMesh`. The last axis is innermost: the
/// ranks along it are consecutive. Copies of a mesh share its groups.
class Mesh {
 public:
  /// One dimension of the grid.
  struct Axis {
    std::string name;  ///< The name by which `operator[]` finds the axis, such as "dp".
    int size = 1;      ///< The number of ranks along the axis.
  };

  /// Makes a mesh of one rank, with no axes.
  Mesh() : Mesh(Group(), {}) {}

  /// Arranges the ranks of `world`, whose size must be the product of the axes' sizes. This is a blocking collective.
  Mesh(Group world, std::vector<Axis> axes);

  /// The group of all ranks in the mesh.
  const Group& world() const { return world_; }
  /// The axes, from the outermost to the innermost.
  const std::vector<Axis>& axes() const { return axes_; }

  /// Returns the group of the ranks that differ from this rank along `axis` only. The group is named after the axis,
  /// and its `rank()` is this rank's coordinate on the axis.
  Group operator[](std::string_view axis) const;

  /// Returns the group of the ranks that differ from this rank along `axes` only, with a name like "dp+tp". `axes` must
  /// be in the mesh's order. The first request for a combination of axes is a blocking collective of the whole mesh.
  Group operator[](std::initializer_list<std::string_view> axes) const;

 private:
  Group along(const std::vector<std::string_view>& names) const;

  Group world_;
  std::vector<Axis> axes_;
  std::shared_ptr<std::map<std::string, Group>> groups_;
};

}  // namespace braid
