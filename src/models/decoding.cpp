#include <braid/models/decoding.h>

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

namespace braid {
namespace {

thread_local Decoding* innermost_decoding = nullptr;

/// Writes `fresh` into `cache` from position `start` on, and returns all positions up to its end.
at::Tensor append_to_cache(at::Tensor& cache, int64_t start, const at::Tensor& fresh) {
  const int64_t end = start + fresh.size(1);
  if (!cache.defined()) cache = fresh.slice(1, 0, 0);
  if (cache.size(1) < end) cache = at::constant_pad_nd(cache, {0, 0, 0, 0, 0, (2 * end) - cache.size(1)});
  cache.slice(1, start, end).copy_(fresh);
  return cache.slice(1, 0, end);
}

}  // namespace

Decoding::Decoding() : outer_(std::exchange(innermost_decoding, this)) {}

Decoding::~Decoding() { innermost_decoding = outer_; }

bool Decoding::is_active() { return innermost_decoding != nullptr; }

int64_t Decoding::position() { return innermost_decoding == nullptr ? 0 : innermost_decoding->position_; }

at::Tensor Decoding::attend(const void* site, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            ops::RopeTable* rope, ops::AttentionOptions options) {
  const int64_t key_seq = position() + key.size(1);
  options.query_offset = key_seq - query.size(1);
  if (rope != nullptr) options.rope_table = rope->rows(key_seq, query.device());
  if (innermost_decoding == nullptr) return ops::attention(query, key, value, options);
  auto& [keys, values] = innermost_decoding->cache_[site];
  // The keys behind the first query's window are not even rotated.
  const int64_t first = options.window > 0 ? std::max<int64_t>(options.query_offset - options.window + 1, 0) : 0;
  options.query_offset -= first;
  if (options.rope_table.defined()) options.rope_table = options.rope_table.slice(0, first);
  if (options.segments.defined()) options.segments = options.segments.slice(1, first);
  if (options.dropout_mask.defined()) options.dropout_mask = options.dropout_mask.slice(3, first);
  return ops::attention(query, append_to_cache(keys, position(), key).slice(1, first),
                        append_to_cache(values, position(), value).slice(1, first), options);
}

at::Tensor Decoding::attend(const void* site, const at::Tensor& qkv, int64_t heads, int64_t kv_heads,
                            ops::RopeTable* rope, ops::AttentionOptions options) {
  // A tensor-parallel rank without heads has nothing to cache.
  if (innermost_decoding != nullptr && heads > 0) {
    const auto parts = qkv.unflatten(2, {heads + (2 * kv_heads), -1}).split_with_sizes({heads, kv_heads, kv_heads}, 2);
    return attend(site, parts[0], parts[1], parts[2], rope, std::move(options)).flatten(2);
  }
  if (rope != nullptr) options.rope_table = rope->rows(qkv.size(1), qkv.device());
  return ops::packed_attention(qkv, heads, kv_heads, options);
}

}  // namespace braid
