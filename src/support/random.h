#pragma once

#include <array>
#include <cstdint>
#include <string_view>

/// A counter-based generator: a draw is a function of a key and an index, so any rank can make any part of a stream.
namespace braid::detail {

inline constexpr std::array<uint64_t, 3> kSplitMix = {0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB};

/// Draw `index` of the stream `key`, by SplitMix64. A draw can itself be the key of a stream.
constexpr uint64_t random_bits(uint64_t key, uint64_t index) {
  uint64_t bits = key + ((index + 1) * kSplitMix[0]);
  bits = (bits ^ (bits >> 30)) * kSplitMix[1];
  bits = (bits ^ (bits >> 27)) * kSplitMix[2];
  return bits ^ (bits >> 31);
}

/// The key of the stream that `name` has under `seed`.
constexpr uint64_t random_key(uint64_t seed, std::string_view name) {
  uint64_t key = random_bits(seed, name.size());
  for (const char letter : name) key = random_bits(key, static_cast<unsigned char>(letter));
  return key;
}

}  // namespace braid::detail
