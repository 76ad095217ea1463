#include "ops/attention.h"

#include <braid/error.h>
#include <braid/models/attention.h>
#include <braid/models/decoding.h>

#include "autograd/opaque.h"
#include "context_parallel/sequence.h"
#include "context_parallel/split_attention.h"
#include "ops/segments.h"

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

ops::AttentionOptions CoreAttentionImpl::within_records(ops::AttentionOptions options, const at::Tensor& positions,
                                                        const at::Tensor& input) const {
  if (Decoding::is_active())
    throw UsageError("a Decoding continues one sequence in each row, so it takes no positions; leave kPositions out");
  ops::detail::check_positions_fit(positions, input);
  options.segments = ops::detail::segments_from(positions);
  if (rope() != nullptr) options.rope_table = rope()->rows(positions, input.device());
  return options;
}

at::Tensor CoreAttentionImpl::attend_across_ranks(const at::Tensor& query, const at::Tensor& key,
                                                  const at::Tensor& value, const at::Tensor& sample_keys,
                                                  const at::Tensor& positions) const {
  if (Decoding::is_active())
    throw UsageError("a context-parallel model cannot decode; copy it into a plain one with braid::gather_model");
  ops::detail::check_attention_shapes(query, key, value);
  const auto split = detail::running_split("the module 'core_attention'", {query, key}, 1, *context_group);
  ops::AttentionOptions whole{.window = settings_.window, .scale = settings_.scale, .soft_cap = settings_.soft_cap};
  if (positions.defined()) {
    whole = within_records(whole, positions, query.new_empty({query.size(0), split->length, 0}));
  } else if (rope() != nullptr) {
    whole.rope_table = rope()->rows(split->length, query.device());
  }
  detail::DrawDropout draw;
  if (dropout_->active()) {
    whole.dropout = dropout_->probability();
    draw = [&](detail::Span queries, detail::Span keys) {
      return dropout_->mask({query.size(0), query.size(2), queries.count, keys.count}, sample_keys,
                            {0, 0, queries.first, keys.first});
    };
  }
  return detail::split_attention({query, key, value}, whole, draw, *split, *context_group);
}

at::Tensor CoreAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                      const at::Tensor& sample_keys, const at::Tensor& positions) const {
  if (context_group) {
    const auto across = [this](const Tensors& x) { return Tensors{attend_across_ranks(x[0], x[1], x[2], x[3], x[4])}; };
    return detail::call_opaque(*this, across, {query, key, value, sample_keys, positions})[0];
  }
  ops::AttentionOptions chosen = options(query.size(0), query.size(2), query.size(1), key.size(1), sample_keys);
  if (!positions.defined()) return Decoding::attend(this, query, key, value, rope(), chosen);
  chosen.query_offset = key.size(1) - query.size(1);
  return ops::attention(query, key, value, within_records(chosen, positions, key));
}

at::Tensor CoreAttention::forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                  const at::Tensor& sample_keys, const at::Tensor& positions) {
  Tensors inputs = {query, key, value, sample_keys};
  if (positions.defined()) inputs.push_back(positions);
  // A hook that passes on only four tensors must not join the records.
  const auto inner = [&](const Tensors& x) {
    return Tensors{CoreAttentionImpl::forward(x.at(0), x.at(1), x.at(2), x.at(3), x.size() > 4 ? x[4] : positions)};
  };
  return through_hooks(inner, std::move(inputs)).at(0);
}

at::Tensor CoreAttention::forward_packed(const at::Tensor& qkv, int64_t heads, int64_t kv_heads, int64_t head_dim,
                                         const at::Tensor& sample_keys, const at::Tensor& positions) {
  if (!has_hooks() && !context_group) {
    const CoreAttentionImpl* const site = this;
    const ops::AttentionOptions chosen = options(qkv.size(0), heads, qkv.size(1), qkv.size(1), sample_keys);
    return positions.defined() ? ops::packed_attention(qkv, heads, kv_heads, within_records(chosen, positions, qkv))
                               : Decoding::attend(site, qkv, heads, kv_heads, rope(), chosen);
  }
  const auto parts =
      qkv.unflatten(2, {heads + (2 * kv_heads), head_dim}).split_with_sizes({heads, kv_heads, kv_heads}, 2);
  return forward(parts[0], parts[1], parts[2], sample_keys, positions).flatten(2);
}

}  // namespace braid
