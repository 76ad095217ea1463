#pragma once

/// \file
/// The cosines and sines of rotary position embeddings (RoPE).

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
    int64_t beyond;                  ///< The longest sequence that still uses the ordinary frequencies.
    std::vector<float> frequencies;  ///< For each pair of a head's elements, its radians per position.
  };

  /// `magnitude` multiplies the cosines and the sines.
  explicit RopeTable(std::vector<float> frequencies, double magnitude = 1,
                     std::optional<LongSequences> long_sequences = {});

  /// Returns float32 [length, rotary_dim], for a sequence of that length. A trace records the result as a constant.
  /// Under context parallelism, the length of this rank's shard gives that shard's rows of the whole sequence's table.
  at::Tensor rows(int64_t length, at::Device device);

  /// Returns float32 [batch, seq, rotary_dim], for the int64 `positions` [batch, seq] of packed records, which count up
  /// from 0 in each record. A record gets the rows of a sequence of its own length. The host reads `positions`, so keep
  /// them on the CPU. Layers that ask for the same positions in turn share one result.
  at::Tensor rows(const at::Tensor& positions, at::Device device);

 private:
  at::Tensor look_up(const at::Tensor& positions, at::Device device);

  std::vector<float> frequencies_;
  double magnitude_;
  std::optional<LongSequences> long_sequences_;
  std::mutex mutex_;
  std::array<at::Tensor, 2> tables_;  // For short sequences and for long ones.
  at::Tensor last_positions_, last_rows_;
};

}  // namespace braid::ops
