#include <braid/models/attention.h>
#include <braid/models/decoding.h>

#include <ATen/ATen.h>

#include <utility>

namespace braid {

CoreAttentionImpl::CoreAttentionImpl(Settings settings)
    : Module("braid::CoreAttention"),
      settings_(std::move(settings)),
      dropout_(register_module("dropout", Dropout(settings_.dropout, settings_.dropout_stream))) {}

ops::AttentionOptions CoreAttentionImpl::options(int64_t batch, int64_t heads, int64_t seq, int64_t key_seq,
                                                 const at::Tensor& sample_keys) const {
  ops::AttentionOptions options{.window = settings_.window, .scale = settings_.scale, .soft_cap = settings_.soft_cap};
  if (dropout_->active()) {
    options.dropout_mask = dropout_->mask({batch, heads, seq, Decoding::position() + key_seq}, sample_keys);
    options.dropout = dropout_->probability();
  }
  return options;
}

at::Tensor CoreAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                      const at::Tensor& sample_keys) const {
  return Decoding::attend(this, query, key, value, rope(),
                          options(query.size(0), query.size(2), query.size(1), key.size(1), sample_keys));
}

at::Tensor CoreAttention::forward_packed(const at::Tensor& qkv, int64_t heads, int64_t kv_heads, int64_t head_dim,
                                         const at::Tensor& sample_keys) {
  if (!has_hooks()) {
    const CoreAttentionImpl* const site = this;
    return Decoding::attend(site, qkv, heads, kv_heads, rope(),
                            options(qkv.size(0), heads, qkv.size(1), qkv.size(1), sample_keys));
  }
  const auto parts =
      qkv.unflatten(2, {heads + (2 * kv_heads), head_dim}).split_with_sizes({heads, kv_heads, kv_heads}, 2);
  return forward(parts[0], parts[1], parts[2], sample_keys).flatten(2);
}

}  // namespace braid
