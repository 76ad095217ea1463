#pragma once

#include "support/random.h"

#include <ATen/ATen.h>

namespace braid::detail {

/// `random_bits` in ATen's operators, whose products wrap around as those of unsigned integers do.
inline at::Tensor random_bits_of(const at::Tensor& key, const at::Tensor& index) {
  const auto mixed = [](const at::Tensor& bits, int shift) {
    return bits ^ (bits.bitwise_right_shift(shift) & static_cast<int64_t>(UINT64_MAX >> shift));
  };
  const auto& [increment, first, second] = kSplitMix;
  const at::Tensor bits = key + ((index + 1) * static_cast<int64_t>(increment));
  return mixed(mixed(mixed(bits, 30) * static_cast<int64_t>(first), 27) * static_cast<int64_t>(second), 31);
}

}  // namespace braid::detail
