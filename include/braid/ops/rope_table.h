#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <mutex>
#include <vector>

namespace braid::ops {

/// theta^(-2i / head_dim) for each pair i of a head: its rotation in radians a position.
std::vector<float> rope_frequencies(int64_t head_dim, double theta);

/// Makes and caches the table that `rope` and `causal_attention` take. It is neither a parameter nor a buffer, so
/// sharding, casting or loading a model cannot spoil it. Threads may share one.
class RopeTable {
 public:
  explicit RopeTable(std::vector<float> frequencies);

  /// Float32 [length, head_dim], for positions 0 to length - 1. A trace records it as a constant.
  at::Tensor rows(int64_t length, at::Device device);

 private:
  std::vector<float> frequencies_;
  std::mutex mutex_;
  at::Tensor table_;
};

}  // namespace braid::ops
