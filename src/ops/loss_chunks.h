#pragma once

#include <ATen/ceil_div.h>

#include <algorithm>
#include <cstdint>

namespace braid::ops::detail {

/// The number of tokens in each chunk of `linear_cross_entropy` but the last. `classes` is the size of the whole
/// vocabulary, so that all ranks of a sharded one get the same number.
inline int64_t loss_chunk_tokens(int64_t tokens, int64_t classes, int64_t dim, bool on_gpu, bool trains_weight) {
  constexpr int64_t kSmallLogits = 1 << 23;
  // Each chunk reads the whole weight twice, so longer chunks are faster. They may take this share of all the logits.
  constexpr int64_t kShare = 16;
  constexpr int64_t kLongEnough = 1024;
  // With fewer rows, a product against a large weight no longer runs at a useful speed. On an H100, adding a chunk of
  // 1,024 to the float32 gradient of the weight would take as long as multiplying it. On the CPU, a trained
  // weight's gradient is already as large as the logits of `dim` tokens, so `dim / 2` adds at most half of that again.
  const int64_t fewest = on_gpu ? 4096 : trains_weight ? std::clamp<int64_t>(dim / 2, 32, kLongEnough) : 32;
  // Several chunks need a float32 gradient of the weight, which is as large as the bfloat16 logits of 2 * dim tokens.
  if (on_gpu && tokens <= fewest + (2 * dim)) return tokens;
  const int64_t limit = std::max({kSmallLogits / classes, fewest, std::min(tokens / kShare, kLongEnough)});
  // On the CPU, that gradient is as large as the logits of `dim` tokens.
  if (!on_gpu && trains_weight && tokens <= limit + dim) return tokens;
  return at::ceil_div(tokens, at::ceil_div(tokens, limit));
}

}  // namespace braid::ops::detail
