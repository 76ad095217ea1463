#include <braid/error.h>
#include <braid/ops/rope_table.h>

#include "torch_internals/modes.h"

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include <cmath>
#include <utility>

namespace braid::ops {

std::vector<float> rope_frequencies(int64_t head_dim, double theta) {
  if (head_dim <= 0 || head_dim % 2 != 0 || !(theta > 0)) {
    throw UsageError("RoPE needs a positive, even head size and a positive theta, but got {} and {}", head_dim, theta);
  }
  // In float32 throughout, as published models were trained.
  std::vector<float> frequencies;
  for (int64_t i = 0; i < head_dim; i += 2) {
    frequencies.push_back(1 /
                          std::pow(static_cast<float>(theta), static_cast<float>(i) / static_cast<float>(head_dim)));
  }
  return frequencies;
}

RopeTable::RopeTable(std::vector<float> frequencies) : frequencies_(std::move(frequencies)) {}

at::Tensor RopeTable::rows(int64_t length, at::Device device) {
  // The table outlives the mode that it was made in: one made for inference must also serve training.
  const c10::InferenceMode training(false);
  const braid::detail::NoTracingGuard untraced;
  const std::scoped_lock lock(mutex_);
  if (!table_.defined() || table_.size(0) < length || table_.device() != device) {
    const auto angles = at::arange(length, at::kFloat).unsqueeze(1) * at::tensor(frequencies_, at::kFloat);
    table_ = at::cat({angles.cos(), angles.sin()}, 1).to(device);
  }
  return table_.narrow(0, 0, length);
}

}  // namespace braid::ops
