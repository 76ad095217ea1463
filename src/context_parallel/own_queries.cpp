#include "context_parallel/own_queries.h"

#include <braid/error.h>

#include "autograd/forward_context.h"
#include "context_parallel/split_attention.h"
#include "ops/dispatch.h"
#include "torch_internals/mode_key.h"

#include <ATen/ATen.h>

namespace braid::detail {
namespace {

using ops::detail::OptionalTensor;

/// Throws if an attention of these lengths is one of this rank's shard with itself. One that is not causal may be a
/// cross-attention whose memory happens to have that length, but a cross-attention follows a self-attention.
void check_has_all_keys(int64_t queries, int64_t keys, bool is_causal) {
  if (!is_causal && forward_modes().attended_across_ranks) return;
  const SequenceSplit* const split = forward_modes().sequence_split.get();
  if (split == nullptr || queries != keys || queries != split->own_length()) return;
  throw UsageError(
      "an attention runs on rank {}'s shard of the sequence, and would miss the other ranks' keys; move it into a "
      "braid::Hooked module of the query, the key and the value, and give that module the style ContextParallel",
      split->group.rank());
}

/// The split whose own queries are all that an attention of these lengths needs, or null.
const SequenceSplit* split_of_queries(int64_t queries, int64_t keys, bool is_causal) {
  check_has_all_keys(queries, keys, is_causal);
  const SequenceSplit* const own = forward_modes().own_queries.get();
  return own != nullptr && queries == own->length && keys == own->length ? own : nullptr;
}

/// Returns the whole sequence along `dim`: what `attend` gives for each of this rank's chunks, and zeros elsewhere.
at::Tensor on_own_chunks(const SequenceSplit& split, int64_t dim, c10::function_ref<at::Tensor(Span)> attend) {
  Tensors parts;
  int64_t done = 0;
  const auto skip_to = [&](int64_t position, const at::Tensor& like) {
    std::vector<int64_t> shape = like.sizes().vec();
    shape[dim] = position - done;
    parts.push_back(like.new_zeros(shape));
  };
  for (const Span& chunk : split.chunks(split.group.rank())) {
    // A rank without tokens still needs a backward, for its collectives, and so computes a query that it will not use.
    const bool stands_in = parts.empty() && split.own_length() == 0;
    if (chunk.count == 0 && !stands_in) continue;
    const Span queries = stands_in ? Span{0, std::min<int64_t>(split.length, 1)} : chunk;
    const at::Tensor part = attend(queries);
    skip_to(queries.first, part);
    parts.push_back(part);
    done = queries.end();
  }
  skip_to(split.length, at::Tensor(parts.back()));
  return at::cat(parts, dim);
}

at::Tensor attend_own_chunks(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                             const ops::AttentionOptions& options, const SequenceSplit& split) {
  const QuerySpans spans(options);
  return on_own_chunks(split, 1, [&](Span queries) {
    const Span keys = spans.keys_of(queries);
    return ops::attention(queries.of(query, 1), keys.of(key, 1), keys.of(value, 1), spans.options_of(queries));
  });
}

at::Tensor watched_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                             const OptionalTensor& rope_table, int64_t query_offset, const OptionalTensor& segments,
                             int64_t window, std::optional<double> scale, double soft_cap,
                             const OptionalTensor& dropout_mask, double dropout) {
  const WithoutDispatchKey only_the_outermost(kModeKey);
  const at::Tensor none;
  const ops::AttentionOptions options{
      rope_table.value_or(none),   query_offset, segments.value_or(none), window, scale, soft_cap,
      dropout_mask.value_or(none), dropout};
  const bool is_usual = query.dim() == 4 && key.dim() == 4 && value.dim() == 4 && query_offset == 0;
  const SequenceSplit* const split = is_usual ? split_of_queries(query.size(1), key.size(1), true) : nullptr;
  return split != nullptr ? attend_own_chunks(query, key, value, options, *split)
                          : ops::attention(query, key, value, options);
}

void watched_packed_attention(const c10::OperatorHandle& op, c10::Stack* stack) {
  const WithoutDispatchKey only_the_outermost(kModeKey);
  const at::Tensor qkv = stack->at(stack->size() - op.schema().arguments().size()).toTensor();
  if (qkv.dim() == 3) check_has_all_keys(qkv.size(1), qkv.size(1), /*is_causal=*/true);
  op.callBoxed(stack);
}

at::Tensor watched_sdpa(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        const OptionalTensor& optional_mask, double dropout, bool is_causal,
                        std::optional<double> scale, bool enable_gqa) {
  const WithoutDispatchKey only_the_outermost(kModeKey);
  const at::Tensor mask = optional_mask.value_or(at::Tensor());
  const bool is_usual = query.dim() >= 2 && key.dim() >= 2 && value.dim() >= 2 && !(is_causal && mask.defined());
  const SequenceSplit* const split = is_usual ? split_of_queries(query.size(-2), key.size(-2), is_causal) : nullptr;
  if (split == nullptr)
    return at::scaled_dot_product_attention(query, key, value, optional_mask, dropout, is_causal, scale, enable_gqa);

  const bool has_heads = query.dim() == 4 && key.dim() == 4 && key.sizes().slice(0, 3) == value.sizes().slice(0, 3) &&
                         query.size(0) == key.size(0) && (enable_gqa || query.size(1) == key.size(1));
  if (is_causal && dropout == 0 && has_heads && scale.value_or(1) > 0) {
    return attend_own_chunks(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), {.scale = scale},
                             *split)
        .transpose(1, 2);
  }
  return on_own_chunks(*split, std::max({query.dim(), key.dim(), value.dim()}) - 2, [&](Span queries) {
    const Span keys{0, is_causal ? queries.end() : split->length};
    at::Tensor visible = mask.defined() && mask.dim() >= 2 && mask.size(-2) > 1 ? queries.of(mask, -2) : mask;
    if (is_causal)
      visible = at::ones({queries.count, keys.count}, query.options().dtype(at::kBool)).tril_(queries.first);
    return at::scaled_dot_product_attention(queries.of(query, -2), keys.of(key, -2), keys.of(value, -2),
                                            ops::detail::if_defined(visible), dropout, /*is_causal=*/false, scale,
                                            enable_gqa);
  });
}

/// A softmax of [batch, heads, queries, keys] belongs to an attention that is written with matrix products. One with
/// fewer dimensions may be a router's.
at::Tensor watched_softmax(const at::Tensor& scores, int64_t dim, std::optional<at::ScalarType> dtype) {
  const WithoutDispatchKey only_the_outermost(kModeKey);
  if (scores.dim() >= 4 && scores.size(-1) > 1)
    check_has_all_keys(scores.size(-2), scores.size(-1), /*is_causal=*/false);
  return at::softmax(scores, dim, dtype);
}

/// Returns the key, for which the watched operators then have their kernels.
c10::DispatchKey key_of_watched_operators() {
  static const auto at_first_use = [] {
    std::array libraries = {mode_library("aten"), mode_library("braid")};
    libraries[0].impl("scaled_dot_product_attention", watched_sdpa);
    libraries[0].impl("softmax.int", watched_softmax);
    libraries[1].impl("attention", watched_attention);
    libraries[1].impl("packed_attention", torch::CppFunction::makeFromBoxedFunction<&watched_packed_attention>());
    return libraries;
  }();
  return kModeKey;
}

}  // namespace

WatchingAttention::WatchingAttention() : key_(key_of_watched_operators()) {}

}  // namespace braid::detail
