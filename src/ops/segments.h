#pragma once

// Rows that hold several records: their segments, and the positions that mark those.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace braid::ops::detail {

/// The positions [first, first + length) of one row.
struct Segment {
  int64_t row, first, length;
};

/// The segments that `AttentionOptions::segments` names, in order. Returns nothing if one of them is not a single run
/// of positions.
std::optional<std::vector<Segment>> segment_runs(const at::Tensor& segments);

/// The first key that a query at `position` or later sees, in any row.
int64_t earliest_key(const std::vector<Segment>& segments, int64_t position);

/// Starts to copy the CPU tensor `host` to `device`. The host does not wait.
at::Tensor send_to(const at::Tensor& host, at::Device device);

// The next two are dispatcher operators, so a trace has them. Each reads `positions` [batch, seq] on the host, and
// throws a UsageError unless they are int64 and count up from a 0 at the start of each row and segment.

/// Returns the `AttentionOptions::segments` of `positions`, on the CPU.
at::Tensor segments_from(const at::Tensor& positions);

/// Returns each token's row in `table`, on the table's device. A token's row is its position. In a segment of more than
/// `short_rows` tokens, if that is given, it is `short_rows` further on.
at::Tensor position_rows(const at::Tensor& positions, const at::Tensor& table, std::optional<int64_t> short_rows = {});

/// Throws a UsageError unless `positions` has one element for each token of `hidden` [batch, seq, ...].
void check_positions_fit(const at::Tensor& positions, const at::Tensor& hidden);

}  // namespace braid::ops::detail
