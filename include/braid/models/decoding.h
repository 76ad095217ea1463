#pragma once

#include <braid/ops/rope_table.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>

namespace braid {

/// While one exists, braid's models on this thread take their input as the continuation of what they have been given
/// since it was made. It keeps the keys and values, so each token is computed once.
class Decoding {
 public:
  Decoding();
  Decoding(const Decoding&) = delete;
  Decoding& operator=(const Decoding&) = delete;
  ~Decoding();

  /// Call it after each forward, with the length of its input.
  void advance(int64_t tokens) { position_ += tokens; }

  // For models.

  /// The position of the first token of the present forward; 0 if there is no Decoding.
  static int64_t position();
  /// `ops::packed_attention`, over the earlier tokens too. `site` tells the model's attentions apart.
  static at::Tensor attend(const void* site, const at::Tensor& qkv, int64_t heads, int64_t kv_heads,
                           ops::RopeTable* rope);

 private:
  Decoding* outer_;
  int64_t position_ = 0;
  std::map<const void*, at::Tensor> past_;  // [2, batch, kv_heads, capacity, head_dim]
};

}  // namespace braid
