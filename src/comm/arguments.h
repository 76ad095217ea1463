#pragma once

// The checks that a rank can make of an operation's arguments by itself. Each throws a UsageError.

#include <braid/comm/types.h>

#include <vector>

namespace braid::detail {

void check_dense(Operation operation, at::TensorList tensors);
void check_reducible(Operation operation, at::TensorList tensors, Reduce reduce);

/// Checks that each of `wholes` is `ranks` of the matching one of `parts`.
void check_parts(Operation operation, at::TensorList wholes, at::TensorList parts, int ranks);

/// The bytes of `tensor` that go to or come from each rank in an all-to-all.
std::vector<int64_t> bytes_by_rank(const char* role, const at::Tensor& tensor, at::IntArrayRef splits, int ranks);

/// The checks of an uneven all-gather: of its inputs alone, and of all its arguments.
void check_has_rows(at::TensorList inputs);
void check_rows(at::TensorList outputs, at::TensorList inputs, at::IntArrayRef rows, int rank, int ranks);

}  // namespace braid::detail
