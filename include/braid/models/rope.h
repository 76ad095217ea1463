#pragma once

// The settings of a decoder's rotary position embedding (RoPE).

#include <braid/ops/rope_table.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace braid {

/// A way to stretch RoPE to a longer context. The types and members are those of transformers' `rope_scaling`.
struct RopeScaling {
  enum class Type : uint8_t {
    Llama3,    ///< Slow rotations become `factor` times slower and fast ones stay, with a ramp over their speeds.
    Linear,    ///< Every rotation becomes `factor` times slower.
    Yarn,      ///< As `Llama3`, but the ramp is over the pairs' indices, and the rotated elements grow.
    LongRope,  ///< Each pair is slowed by a factor of its own, and the rotated elements grow.
  };

  Type type = Type::Llama3;
  double factor = 8;
  /// `Llama3`'s ramp runs between the pairs that turn these numbers of times in `original_seq_len` positions.
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int64_t original_seq_len = 8192;  ///< The context that the model had before the scaling.
  /// `Yarn`'s ramp runs between the pairs that turn these numbers of times in `original_seq_len` positions.
  double beta_slow = 1;
  double beta_fast = 32;
  bool truncate = true;  ///< Whether the ends of `Yarn`'s ramp are rounded outwards to whole pairs.
  /// `LongRope`'s factor for each pair, in sequences of up to `original_seq_len` positions and in longer ones.
  std::vector<double> short_factor;
  std::vector<double> long_factor;
  /// What the rotated elements are multiplied by. Default: 1, or what `Yarn` and `LongRope` derive from `factor`.
  std::optional<double> attention_factor;

  /// Returns `attention_factor`, or its default.
  double magnitude() const;

  bool operator==(const RopeScaling&) const = default;
};

struct Rope {
  double theta = 10000;
  std::optional<RopeScaling> scaling;

  /// Returns the table that rotates the first `rotary_dim` elements of a head.
  std::shared_ptr<ops::RopeTable> make_table(int64_t rotary_dim) const;

  bool operator==(const Rope&) const = default;
};

}  // namespace braid
