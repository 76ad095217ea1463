#pragma once

#include <cstdint>
#include <optional>

namespace braid::detail {

/// A base of an embedding module that has PyTorch's `padding_idx`. A transformation that cuts the module's weight by
/// rows renumbers it.
struct PaddingRow {
  /// The row of this rank's weight that gets no gradient from the lookup.
  std::optional<int64_t> padding_row;
};

}  // namespace braid::detail
