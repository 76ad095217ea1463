#include <braid/models/attention.h>
#include <braid/models/decoding.h>

#include <ATen/ATen.h>

#include <utility>

namespace braid {

CoreAttentionImpl::CoreAttentionImpl(std::shared_ptr<ops::RopeTable> rope, double dropout,
                                     std::string_view dropout_stream)
    : Module("braid::CoreAttention"),
      rope_(std::move(rope)),
      dropout_(register_module("dropout", Dropout(dropout, dropout_stream))) {}

ops::AttentionOptions CoreAttentionImpl::dropout_options(int64_t batch, int64_t heads, int64_t seq, int64_t key_seq,
                                                         const at::Tensor& sample_keys) const {
  if (!dropout_->active()) return {};
  return {.dropout_mask = dropout_->mask({batch, heads, seq, Decoding::position() + key_seq}, sample_keys),
          .dropout = dropout_->probability()};
}

at::Tensor CoreAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                      const at::Tensor& sample_keys) const {
  return Decoding::attend(this, query, key, value, rope(),
                          dropout_options(query.size(0), query.size(2), query.size(1), key.size(1), sample_keys));
}

at::Tensor CoreAttention::forward_packed(const at::Tensor& qkv, int64_t heads, int64_t kv_heads, int64_t head_dim,
                                         const at::Tensor& sample_keys) {
  if (!has_hooks()) {
    const CoreAttentionImpl* const site = this;
    return Decoding::attend(site, qkv, heads, kv_heads, rope(),
                            dropout_options(qkv.size(0), heads, qkv.size(1), qkv.size(1), sample_keys));
  }
  const auto parts =
      qkv.unflatten(2, {heads + (2 * kv_heads), head_dim}).split_with_sizes({heads, kv_heads, kv_heads}, 2);
  return forward(parts[0], parts[1], parts[2], sample_keys).flatten(2);
}

}  // namespace braid
