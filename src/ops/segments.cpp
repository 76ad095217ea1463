#include "ops/segments.h"

#include <braid/error.h>

#include "ops/dispatch.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <span>
#include <unordered_set>

namespace braid::ops::detail {
namespace {

std::vector<Segment> checked_segments(const at::Tensor& positions) {
  expect_layout("the positions", positions, positions.dim() == 2, "[batch, seq]");
  if (positions.scalar_type() != at::kLong)
    throw UsageError("the positions must hold Long, but hold {}", c10::toString(positions.scalar_type()));
  const at::Tensor on_host = positions.cpu();
  const auto values = on_host.accessor<int64_t, 2>();
  std::vector<Segment> runs;
  for (int64_t row = 0; row < values.size(0); ++row) {
    for (int64_t i = 0; i < values.size(1); ++i) {
      const int64_t position = values[row][i];
      if (position != 0 && (i == 0 || position != runs.back().length)) {
        throw UsageError("token {} of row {} has the position {}; count up from 0 in each row and in each record", i,
                         row, position);
      }
      if (position == 0) runs.push_back({row, i, 0});
      ++runs.back().length;
    }
  }
  return runs;
}

std::span<int64_t> elements_in(const at::Tensor& rows, const Segment& segment) {
  return {rows.mutable_data_ptr<int64_t>() + (segment.row * rows.size(1)) + segment.first,
          static_cast<size_t>(segment.length)};
}

at::Tensor segments_from_op(const at::Tensor& positions) {
  const at::Tensor segments = at::empty(positions.sizes(), at::kLong);
  for (const Segment& segment : checked_segments(positions))
    std::ranges::fill(elements_in(segments, segment), segment.first);
  return segments;
}

at::Tensor position_rows_op(const at::Tensor& positions, const at::Tensor& table, std::optional<int64_t> short_rows) {
  const at::Tensor rows = at::empty(positions.sizes(), at::kLong);
  for (const Segment& segment : checked_segments(positions)) {
    const int64_t first = short_rows && segment.length > *short_rows ? *short_rows : 0;
    if (first + segment.length > table.size(0)) {
      throw UsageError("row {} has a record of {} tokens, but the model has only {} positions; use shorter records",
                       segment.row, segment.length, table.size(0));
    }
    const std::span<int64_t> own = elements_in(rows, segment);
    std::iota(own.begin(), own.end(), first);
  }
  return send_to(rows, table.device());
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def("segments_from(Tensor positions) -> Tensor", segments_from_op);
  library.def("position_rows(Tensor positions, Tensor table, int? short_rows) -> Tensor", position_rows_op);
}

}  // namespace

std::optional<std::vector<Segment>> segment_runs(const at::Tensor& segments) {
  const at::Tensor on_host = segments.to(at::kCPU, at::kLong);
  const auto ids = on_host.accessor<int64_t, 2>();
  std::vector<Segment> runs;
  for (int64_t row = 0; row < ids.size(0); ++row) {
    std::unordered_set<int64_t> seen;
    for (int64_t i = 0; i < ids.size(1); ++i) {
      if (i == 0 || ids[row][i] != ids[row][i - 1]) {
        if (!seen.insert(ids[row][i]).second) return std::nullopt;
        runs.push_back({row, i, 0});
      }
      ++runs.back().length;
    }
  }
  return runs;
}

int64_t earliest_key(const std::vector<Segment>& segments, int64_t position) {
  int64_t key = position;
  for (const Segment& segment : segments) {
    if (segment.first + segment.length > position) key = std::min(key, segment.first);
  }
  return key;
}

at::Tensor send_to(const at::Tensor& host, at::Device device) {
  if (device.is_cpu()) return host;
  return at::empty(host.sizes(), host.options().pinned_memory(true)).copy_(host).to(device, /*non_blocking=*/true);
}

at::Tensor segments_from(const at::Tensor& positions) {
  return dispatch<segments_from_op>("braid::segments_from", positions);
}

at::Tensor position_rows(const at::Tensor& positions, const at::Tensor& table, std::optional<int64_t> short_rows) {
  return dispatch<position_rows_op>("braid::position_rows", positions, table, short_rows);
}

void check_positions_fit(const at::Tensor& positions, const at::Tensor& hidden) {
  expect_shape("the positions", positions, hidden.sizes().slice(0, 2));
}

}  // namespace braid::ops::detail
