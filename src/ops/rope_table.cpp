#include <braid/error.h>
#include <braid/ops/rope_table.h>

#include "autograd/forward_context.h"
#include "ops/dispatch.h"
#include "ops/segments.h"
#include "ops/sequence_split.h"
#include "torch_internals/dispatch_modes.h"
#include "torch_internals/modes.h"

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace braid::ops {
namespace {

/// Until the result is destroyed, a length is that of a whole sequence, even if a shard has the same length.
auto with_whole_lengths() {
  auto& split = braid::detail::forward_modes().sequence_split;
  return c10::make_scope_exit([&split, outer = std::exchange(split, nullptr)] { split = outer; });
}

}  // namespace

std::vector<float> rope_frequencies(int64_t rotary_dim, double theta) {
  if (rotary_dim <= 0 || rotary_dim % 2 != 0 || !(theta > 0)) {
    throw UsageError("RoPE needs a positive, even number of elements to rotate and a positive theta, but got {} and {}",
                     rotary_dim, theta);
  }
  // In float32 throughout, as published models were trained.
  std::vector<float> frequencies;
  for (int64_t i = 0; i < rotary_dim; i += 2) {
    frequencies.push_back(1 /
                          std::pow(static_cast<float>(theta), static_cast<float>(i) / static_cast<float>(rotary_dim)));
  }
  return frequencies;
}

RopeTable::RopeTable(std::vector<float> frequencies, double magnitude, std::optional<LongSequences> long_sequences)
    : frequencies_(std::move(frequencies)), magnitude_(magnitude), long_sequences_(std::move(long_sequences)) {}

at::Tensor RopeTable::rows(int64_t length, at::Device device) {
  if (const auto split = braid::detail::forward_modes().sequence_split;
      split && length == split->own_length() && length != split->length) {
    return split->own(rows(split->length, device), 0);
  }
  // The table outlives the mode that it was made in: one made for inference must also serve training.
  const c10::InferenceMode training(false);
  const braid::detail::NoTracingGuard untraced;
  const std::scoped_lock lock(mutex_);
  const bool is_long = long_sequences_ && length > long_sequences_->beyond;
  at::Tensor& table = tables_[is_long ? 1 : 0];
  if (!table.defined() || table.size(0) < length || table.device() != device) {
    // Decoding asks for one more row each time, so the table at least doubles.
    const int64_t rows = table.defined() && table.size(0) < length ? std::max(length, 2 * table.size(0)) : length;
    const auto frequencies = at::tensor(is_long ? long_sequences_->frequencies : frequencies_, at::kFloat);
    const auto angles = at::arange(rows, at::kFloat).unsqueeze(1) * frequencies;
    table = at::cat({angles.cos(), angles.sin()}, 1).mul_(magnitude_).to(device);
  }
  return table.narrow(0, 0, length);
}

at::Tensor RopeTable::look_up(const at::Tensor& positions, at::Device device) {
  const auto whole = with_whole_lengths();
  const int64_t length = positions.size(1);
  at::Tensor table = rows(length, device);
  std::optional<int64_t> short_rows;
  if (long_sequences_ && length > long_sequences_->beyond) {
    short_rows = long_sequences_->beyond;
    table = at::cat({rows(*short_rows, device), table});
  }
  return at::embedding(table, detail::position_rows(positions, table, short_rows));
}

at::Tensor RopeTable::rows(const at::Tensor& positions, at::Device device) {
  detail::expect_layout("the positions", positions, positions.dim() == 2, "[batch, seq]");
  // A trace cannot read the positions, and must compute the rows each time that it runs.
  if (braid::detail::tracing()) return look_up(positions, device);
  const c10::InferenceMode training(false);
  const at::Tensor on_host = positions.cpu();
  std::unique_lock lock(mutex_);
  if (last_rows_.defined() && last_rows_.device() == device && last_positions_.dtype() == on_host.dtype() &&
      last_positions_.equal(on_host)) {
    return last_rows_;
  }
  lock.unlock();
  const at::Tensor result = look_up(on_host, device);
  lock.lock();
  last_positions_ = on_host.clone();
  return last_rows_ = result;
}

}  // namespace braid::ops
