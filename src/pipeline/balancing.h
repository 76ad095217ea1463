#pragma once

#include <cstddef>
#include <vector>

namespace braid::detail {

/// The index of the first layer of each stage, for layers of these `costs` and stages on the ranks of `placement`.
/// There are at least as many layers as stages, and every stage gets one.
std::vector<std::ptrdiff_t> balanced_cuts(const std::vector<double>& costs, const std::vector<int>& placement);

}  // namespace braid::detail
