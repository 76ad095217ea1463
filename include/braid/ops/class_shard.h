#pragma once

/// \file
/// Describes the part of a vocabulary that one rank holds.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

namespace braid::ops {

/// Says which classes of a vocabulary the rows of a weight stand for, when ranks have divided those rows.
struct ClassShard {
  int64_t first = 0;    ///< The class of the weight's first row.
  int64_t classes = 0;  ///< The size of the whole vocabulary.
  /// Returns every rank's tensor, stacked in rank order. Autograd does not see the call.
  std::function<at::Tensor(const at::Tensor&)> all_gather;
};

}  // namespace braid::ops
