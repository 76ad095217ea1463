#pragma once

/// \file
/// The settings of a decoder's rotary position embedding (RoPE).

#include <braid/ops/rope_table.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace braid {

/// A way to stretch RoPE to a longer context. The types and members are those of transformers' `rope_scaling`.
struct RopeScaling {
  /// The method of scaling, like `rope_type` in transformers.
  enum class Type : uint8_t {
    Llama3,    ///< Slow rotations become `factor` times slower and fast ones stay, with a ramp over their speeds.
    Linear,    ///< Every rotation becomes `factor` times slower.
    Yarn,      ///< As `Llama3`, but the ramp is over the pairs' indices, and the rotated elements grow.
    LongRope,  ///< Each pair is slowed by a factor of its own, and the rotated elements grow.
  };

  Type type = Type::Llama3;  ///< The method, which decides which of the other members are read.
  double factor = 8;         ///< How many times longer the new context is than `original_seq_len`.
  /// `Llama3` slows a pair by the whole `factor` if it turns fewer times than this in `original_seq_len` positions.
  double low_freq_factor = 1;
  /// `Llama3` leaves a pair alone if it turns more times than this in `original_seq_len` positions.
  double high_freq_factor = 4;
  int64_t original_seq_len = 8192;  ///< The context that the model had before the scaling.
  /// `Yarn` slows a pair by the whole `factor` if it turns fewer times than this in `original_seq_len` positions.
  double beta_slow = 1;
  /// `Yarn` leaves a pair alone if it turns more times than this in `original_seq_len` positions.
  double beta_fast = 32;
  bool truncate = true;  ///< Whether the ends of `Yarn`'s ramp are rounded outwards to whole pairs.
  /// `LongRope`'s factor for each pair, in sequences of up to `original_seq_len` positions.
  std::vector<double> short_factor;
  /// `LongRope`'s factor for each pair, in longer sequences.
  std::vector<double> long_factor;
  /// What the rotated elements are multiplied by. Default: 1, or what `Yarn` and `LongRope` derive from `factor`.
  std::optional<double> attention_factor;
  /// DeepSeek's settings, of which each stands for m(x) = 1 + 0.1 * x * ln(`factor`). If neither is 0, `Yarn`'s default
  /// `attention_factor` is m(`mscale`) / m(`mscale_all_dim`).
  double mscale = 0;
  double mscale_all_dim = 0;  ///< See `mscale` and `score_factor`.

  /// Returns `attention_factor`, or its default.
  double magnitude() const;
  /// Returns the square of m(`mscale_all_dim`), by which latent attention multiplies its scores.
  double score_factor() const;

  /// Whether all settings are equal.
  bool operator==(const RopeScaling&) const = default;
};

/// The rotary position embedding of some of a model's blocks.
struct Rope {
  double theta = 10000;                ///< The base of the frequencies, as `ops::rope_frequencies` takes it.
  std::optional<RopeScaling> scaling;  ///< How the frequencies are stretched to a longer context, if they are.

  /// Returns the table that rotates the first `rotary_dim` elements of a head.
  std::shared_ptr<ops::RopeTable> make_table(int64_t rotary_dim) const;

  /// Whether the bases and the scalings are both equal.
  bool operator==(const Rope&) const = default;
};

}  // namespace braid
