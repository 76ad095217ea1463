#pragma once

/// \file
/// A KV cache, for generating text with braid's decoder.

#include <braid/ops/ops.h>
#include <braid/ops/rope_table.h>

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <map>

namespace braid {

/// A KV cache for generation. While a `Decoding` exists, the decoders on its thread take each input as the continuation
/// of the inputs before it, so each token is computed once. LongRoPE changes every position's rotation when a sequence
/// outgrows `original_seq_len`, so a model that has it needs a new `Decoding` at that length.
class Decoding {
 public:
  Decoding();
  Decoding(const Decoding&) = delete;
  Decoding& operator=(const Decoding&) = delete;
  ~Decoding();

  /// Call this after each forward, with the length of that forward's input.
  void advance(int64_t tokens) { position_ += tokens; }

  /// Whether the thread has a `Decoding`.
  static bool is_active();

  /// Returns the position of the first token of the present forward, which is 0 if the thread has no `Decoding`.
  static int64_t position();

  /// Runs `ops::attention` over the cached keys and values followed by the new ones, which it adds to the cache. It
  /// fills in the options `rope_table` and `query_offset`. `site` tells the model's attention modules apart, and `rope`
  /// may be null. Without a `Decoding`, nothing is cached.
  static at::Tensor attend(const void* site, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           ops::RopeTable* rope, ops::AttentionOptions options = {});
  /// `attend` for the arguments and the result of `ops::packed_attention`.
  static at::Tensor attend(const void* site, const at::Tensor& qkv, int64_t heads, int64_t kv_heads,
                           ops::RopeTable* rope, ops::AttentionOptions options = {});

 private:
  Decoding* outer_;
  int64_t position_ = 0;
  std::map<const void*, std::array<at::Tensor, 2>> cache_;  // Keys and values: [batch, capacity, kv_heads, width].
};

}  // namespace braid
