#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

namespace braid::ops {

/// Returns RoPE's `inv_freq`: pair i of a head rotates by theta^(-2i / rotary_dim) radians for each position.
std::vector<float> rope_frequencies(int64_t rotary_dim, double theta);

/// Computes and caches the cosines and sines that `rope` and `attention` take. The table is neither a parameter nor a
/// buffer, so sharding, casting or loading a model leaves it alone. Several threads may share one RopeTable.
class RopeTable {
 public:
  /// Other frequencies for all positions of a sequence that is longer than `beyond`, as LongRoPE has them.
  struct LongSequences {
    int64_t beyond;
    std::vector<float> frequencies;
  };

  /// `magnitude` multiplies the cosines and the sines.
  explicit RopeTable(std::vector<float> frequencies, double magnitude = 1,
                     std::optional<LongSequences> long_sequences = {});

  /// Returns float32 [length, rotary_dim], for a sequence of that length. A trace records the result as a constant.
  at::Tensor rows(int64_t length, at::Device device);

 private:
  std::vector<float> frequencies_;
  double magnitude_;
  std::optional<LongSequences> long_sequences_;
  std::mutex mutex_;
  std::array<at::Tensor, 2> tables_;  // For short sequences and for long ones.
};

}  // namespace braid::ops
