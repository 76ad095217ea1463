#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <mutex>
#include <vector>

namespace braid::ops {

/// Returns RoPE's `inv_freq`: pair i of a head rotates by theta^(-2i / head_dim) radians for each position.
std::vector<float> rope_frequencies(int64_t head_dim, double theta);

/// Computes and caches the cosines and sines that `rope` and `attention` take. The table is neither a parameter nor a
/// buffer, so sharding, casting or loading a model leaves it alone. Several threads may share one RopeTable.
class RopeTable {
 public:
  explicit RopeTable(std::vector<float> frequencies);

  /// Returns float32 [length, head_dim], for positions 0 to length - 1. A trace records the result as a constant.
  at::Tensor rows(int64_t length, at::Device device);

 private:
  std::vector<float> frequencies_;
  std::mutex mutex_;
  at::Tensor table_;
};

}  // namespace braid::ops
