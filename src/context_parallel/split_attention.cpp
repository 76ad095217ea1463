// Attention across the ranks that hold a sequence's shards, as one autograd node that keeps only this rank's tensors.
//
// The work is cut into *pieces*: one of the rank's two chunks of queries, with some of the key heads. A piece is an
// ordinary attention with a query offset, over the keys from the first that it sees, so it runs on the device's usual
// kernel. While one piece is computed, the keys and values of the next are on their way, and in backward the gradients
// of the one before are on their way back. Keys travel without RoPE, which the kernel applies as it reads them.

#include "context_parallel/split_attention.h"

#include <braid/tensor_parallel/partition.h>

#include "autograd/graph.h"
#include "autograd/tape.h"
#include "context_parallel/row_exchange.h"
#include "ops/dispatch.h"
#include "ops/plain.h"
#include "ops/recording.h"
#include "torch_internals/dispatch_modes.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>

namespace braid::detail {
namespace {

using ops::detail::Qkv;

/// The gradients of the plain form, for the dtypes and modes that have no kernels.
void plain_attention_backward(const at::Tensor& grad, const Qkv& qkv, const ops::AttentionOptions& options,
                              const Qkv& grads) {
  const at::AutoGradMode with_gradients(true);
  Tensors leaves;
  for (const at::Tensor& tensor : qkv) leaves.push_back(tensor.detach().requires_grad_());
  const at::Tensor output = ops::detail::plain::attention({leaves[0], leaves[1], leaves[2]}, options);
  const Tensors terms = gradients_at(backward_roots({output}, {grad}), leaves, /*keep_graph=*/false);
  for (size_t i = 0; i < grads.size(); ++i) grads[i].copy_(terms[i]);
}

/// One rank's part of the attention. The object holds no tensor but the options' tables and masks.
class SplitAttention {
 public:
  SplitAttention(const Qkv& shards, const ops::AttentionOptions& whole, const DrawDropout& draw,
                 const SequenceSplit& split, const Group& group)
      : has_kernels_(!ops::PlainScope::active()), head_dim_(shards[1].size(3)) {
    const QuerySpans spans(whole);
    for (const size_t half : {0, 1}) {
      std::vector<Span> wanted;
      for (int rank = 0; rank < group.size(); ++rank) wanted.push_back(spans.keys_of(split.chunks(rank)[half]));
      const Span queries = split.chunks(group.rank())[half];
      halves_.push_back({RowExchange(split, group, wanted), split.in_shard(queries, group.rank()),
                         spans.options_of(queries), draw ? draw(queries, wanted[group.rank()]) : at::Tensor()});
    }
    // Only the first piece's keys are waited for, so more pieces hide more. The CPU's threads need all heads at once.
    const int64_t kv_heads = shards[1].size(2);
    const auto groups = static_cast<int>(std::min<int64_t>(kv_heads, shards[0].is_cpu() ? 1 : kMostHeadGroups));
    for (int index = 0; index < groups; ++index) {
      const auto [first, count] = even_part(kv_heads, index, groups);
      const int64_t sharing = shards[0].size(2) / kv_heads;
      for (const size_t half : {0, 1}) pieces_.push_back({half, {first * sharing, count * sharing}, {first, count}});
    }
  }

  /// Moves the dropout masks out, for autograd to keep and free.
  Tensors take_masks() { return {std::exchange(halves_[0].mask, {}), std::exchange(halves_[1].mask, {})}; }

  /// Returns the output, and for each piece the number of its kernel's `Forward::state` and then those tensors.
  Tensors forward(const Qkv& shards, const Tensors& masks) const {
    Tensors results = {shards[0].new_empty(ops::detail::with_width(shards[0], shards[2].size(3)))};
    for_each_piece(shards, [&](const Piece& piece, const at::Tensor& rows) {
      const Qkv qkv = operands(queries_of(piece, shards[0]), rows);
      const ops::AttentionOptions options = options_of(piece, masks);
      ops::detail::Forward result;
      if (const auto* const kernels = kernels_of(qkv)) {
        result = kernels->attention(qkv, options);
      } else if (qkv[0].numel() > 0) {
        result.output = ops::detail::plain::attention(qkv, options);
      }
      if (result.output.defined()) queries_of(piece, results[0]).copy_(result.output);
      results.push_back(at::scalar_tensor(std::ssize(result.state), at::kLong));
      results.insert(results.end(), result.state.begin(), result.state.end());
    });
    return results;
  }

  Tensors backward(const at::Tensor& grad, const Qkv& shards, const Tensors& masks, const Tensors& results) const {
    const at::Tensor of_query = shards[0].new_empty(shards[0].sizes());
    const at::ScalarType dtype = shards[1].scalar_type();
    const at::Tensor total =
        shards[1].new_zeros({shards[1].size(1), shards[1].size(0), shards[1].size(2), head_dim_ + shards[2].size(3)},
                            at::toOpMathType(dtype));
    std::function<void()> add_earlier_terms = [] {};
    auto state = results.begin() + 1;
    for_each_piece(shards, [&](const Piece& piece, const at::Tensor& rows) {
      const auto first_state = state + 1;
      state = first_state + state->item<int64_t>();
      const Qkv qkv = operands(queries_of(piece, shards[0]), rows);
      const at::Tensor terms = at::empty_like(rows);
      const Qkv grads = operands(queries_of(piece, of_query), terms);
      if (const auto* const kernels = kernels_of(qkv)) {
        const at::Tensor output = queries_of(piece, results[0]);
        kernels->attention_backward(queries_of(piece, grad), qkv, options_of(piece, masks),
                                    {output.is_cpu() ? output : output.contiguous(), {first_state, state}}, grads);
      } else if (qkv[0].numel() > 0) {
        plain_attention_backward(queries_of(piece, grad), qkv, options_of(piece, masks), grads);
      }
      add_earlier_terms();
      const RowExchange& exchange = halves_[piece.half].exchange;
      add_earlier_terms = [&exchange, pending = exchange.start_return(terms), sum = piece.kv_heads.of(total, 2)] {
        exchange.finish_return(pending, sum);
      };
    });
    add_earlier_terms();
    const Qkv grads = operands(of_query, total.to(dtype));
    return {grads.begin(), grads.end()};
  }

 private:
  static constexpr int64_t kMostHeadGroups = 4;

  /// What the pieces of the early chunk share, or those of the late one.
  struct Half {
    RowExchange exchange;
    Span queries;  // In the shard.
    ops::AttentionOptions options;
    at::Tensor mask;
  };

  struct Piece {
    size_t half;
    Span heads, kv_heads;
  };

  /// Calls `body` with each piece and its rows: [keys, batch, kv_heads, head_dim + value_dim].
  void for_each_piece(const Qkv& shards, c10::function_ref<void(const Piece&, const at::Tensor&)> body) const {
    if (pieces_.empty()) return;
    const at::Tensor own = at::cat({shards[1].transpose(0, 1), shards[2].transpose(0, 1)}, 3);
    const auto start = [&](const Piece& piece) {
      return halves_[piece.half].exchange.start_gather(piece.kv_heads.of(own, 2));
    };
    RowExchange::Pending next = start(pieces_.front());
    for (size_t i = 0; i < pieces_.size(); ++i) {
      RowExchange::Pending present = std::exchange(next, {});
      if (i + 1 < pieces_.size()) next = start(pieces_[i + 1]);
      const at::Tensor rows = halves_[pieces_[i].half].exchange.finish_gather(std::exchange(present, {}));
      body(pieces_[i], rows);
    }
  }

  at::Tensor queries_of(const Piece& piece, const at::Tensor& shard) const {
    return piece.heads.of(halves_[piece.half].queries.of(shard, 1), 2);
  }

  Qkv operands(const at::Tensor& query, const at::Tensor& rows) const {
    const at::Tensor both = rows.transpose(0, 1);
    return {query, both.slice(3, 0, head_dim_), both.slice(3, head_dim_)};
  }

  ops::AttentionOptions options_of(const Piece& piece, const Tensors& masks) const {
    ops::AttentionOptions options = halves_[piece.half].options;
    if (masks[piece.half].defined()) options.dropout_mask = piece.heads.of(masks[piece.half], 1);
    return options;
  }

  const ops::detail::Kernels* kernels_of(const Qkv& qkv) const {
    return has_kernels_ ? ops::detail::kernels_for(qkv) : nullptr;
  }

  bool has_kernels_;
  int64_t head_dim_;
  std::vector<Half> halves_;
  std::vector<Piece> pieces_;
};

}  // namespace

QuerySpans::QuerySpans(ops::AttentionOptions whole) : whole_(std::move(whole)) {
  if (whole_.segments.defined() && whole_.segments.is_cpu()) segments_ = ops::detail::segment_runs(whole_.segments);
}

Span QuerySpans::keys_of(Span queries) const {
  if (queries.count == 0) return queries;
  const int64_t first = std::max(segments_ ? ops::detail::earliest_key(*segments_, queries.first) : 0,
                                 whole_.window == 0 ? 0 : queries.first - whole_.window + 1);
  return {first, queries.end() - first};
}

ops::AttentionOptions QuerySpans::options_of(Span queries) const {
  const Span keys = keys_of(queries);
  ops::AttentionOptions options = whole_;
  options.query_offset = queries.first - keys.first;
  if (whole_.rope_table.defined()) options.rope_table = keys.of(whole_.rope_table, -2);
  if (whole_.segments.defined()) options.segments = keys.of(whole_.segments, 1);
  if (whole_.dropout_mask.defined()) options.dropout_mask = keys.of(queries.of(whole_.dropout_mask, 2), 3);
  return options;
}

at::Tensor split_attention(const Qkv& shards, const ops::AttentionOptions& whole, const DrawDropout& draw,
                           const SequenceSplit& split, const Group& group) {
  const WithoutDispatchKey unwatched(kModeKey);
  Qkv inputs;
  std::ranges::transform(shards, inputs.begin(), ops::detail::autocast);
  ops::detail::Recording recording("SplitAttentionBackward", inputs);
  SplitAttention attention(inputs, whole, draw, split, group);
  const Tensors masks = attention.take_masks();
  const Tensors results = ops::detail::taped("attention", [&] { return attention.forward(inputs, masks); });

  Tensors saved(inputs.begin(), inputs.end());
  for (const Tensors* more : {&masks, &results}) saved.insert(saved.end(), more->begin(), more->end());
  return recording.finish(
      results[0], saved,
      [attention = std::move(attention), count = saved.size()](ops::detail::Backward& node, const at::Tensor& grad) {
        Tensors kept;
        for (size_t i = 0; i < count; ++i) kept.push_back(node.saved(i));
        return attention.backward(grad, {kept[0], kept[1], kept[2]}, {kept[3], kept[4]},
                                  {kept.begin() + 5, kept.end()});
      });
}

}  // namespace braid::detail
