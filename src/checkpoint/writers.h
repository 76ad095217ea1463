#pragma once

// Who writes what. Each rank offers its boxes to rank 0, which chooses the writers and tells each rank its own part. So
// the work is linear in the number of ranks.

#include <braid/checkpoint/state.h>

#include <map>
#include <string>
#include <vector>

namespace braid::detail {

/// What one rank can write.
struct Offer {
  struct Tensor {
    at::ScalarType dtype = at::ScalarType::Undefined;
    std::vector<int64_t> shape;
    std::vector<int64_t> offsets;
    int64_t elements = 0;
    bool is_box = false;  ///< Whether the tensor is laid out as a parameter is, so that any rank that has it will do.
    std::string value;    ///< A checksum, if all ranks must have the same value.
  };

  /// Offers the entry's `own` value. Throws a UsageError if that does not fit the entry.
  void add(const std::string& name, const State::Entry& entry, const at::Tensor& own, bool compares);

  /// Offers whatever value the entry will have.
  void add_place(const std::string& name, const State::Entry& entry);

  std::map<std::string, Tensor> tensors;
  std::vector<std::string> expected;  ///< The names that the rank leaves to others.
};

/// The names of the tensors of which one rank writes its box.
using Assignment = std::vector<std::string>;

/// Collective. A parameter's box goes to the rank that holds it and has the least to write so far. Any other tensor
/// goes to the lowest rank that has it. Throws a UsageError on all ranks if the offers make no checkpoint.
Assignment assign_writers(const Offer& offer, const Group& world);

}  // namespace braid::detail
