#pragma once

// The distributions of a decoder's first weights, for each `Family::Initialization`.

#include <braid/models/decoder.h>

#include <cmath>

namespace braid::detail::decoder {

/// The first weights of learned positions, and of the projections that have no rule below.
inline constexpr Init kUsualInit{.std = 0.02};

inline bool initializes_as_gpt2(const DecoderConfig& config) {
  return config.family.initialization == Family::Initialization::Gpt2;
}

/// Projections into the residual stream start smaller with depth, so that the stream does not grow with it.
inline Init residual_init(const DecoderConfig& config, int64_t block) {
  const int64_t depth = initializes_as_gpt2(config) ? config.layers : block + 1;
  return {.std = 0.02 / std::sqrt(2 * static_cast<double>(depth))};
}

inline Init mlp_up_init(const DecoderConfig& config, int64_t block) {
  return initializes_as_gpt2(config) ? kUsualInit : residual_init(config, block);
}

inline Init head_init(const DecoderConfig& config) {
  return initializes_as_gpt2(config) ? kUsualInit
                                     : Init{.std = 1 / std::sqrt(static_cast<double>(config.dim)), .cut = 3};
}

inline Init embedding_init(const DecoderConfig& config) {
  if (initializes_as_gpt2(config) || config.tied_head) return head_init(config);
  // The residual stream starts with a variance of 1.
  const double scale = config.family.scales_embedding ? std::sqrt(static_cast<double>(config.dim)) : 1;
  return {.std = 1 / (scale * config.embedding_multiplier)};
}

}  // namespace braid::detail::decoder
