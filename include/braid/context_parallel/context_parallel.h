#pragma once

/// \file
/// Context parallelism: the styles that divide a sequence among ranks, and the functions that a model and its loss need
/// beside them. docs/context-parallel.md shows how to use them.
///
/// Every rank of the group gives the model the same batch of whole sequences. A sequence of any length is cut into 2n
/// chunks for n ranks, and rank r's *shard* is the chunk r followed by the chunk 2n - 1 - r, so that causal attention
/// gives all ranks equal work. Each rank computes the loss of its own tokens, and data parallelism sums the gradients.

#include <braid/tensor_parallel/parallelize.h>

#include <cstdint>
#include <optional>
#include <string>

namespace braid {

/// Cuts one of a module's inputs down to this rank's shard of the sequence. The rest of the model then runs on shards,
/// in later pipeline stages too.
struct ShardSequenceInput {
  static constexpr bool kSplitsTokens = true;  ///< The ranks hold different tokens.

  size_t input = 0;  ///< Which of the module's inputs is cut.
  int64_t dim = 1;   ///< The dimension of the sequence, counted from the front.

  /// Adds the hook that cuts the input.
  void apply(const StyleSite& site) const;
  /// Makes the layers hand the sequence's length on, as an empty tensor among their outputs.
  void apply_onwards(const Layers& layers, const Group& group) const;
};

/// As `ShardSequenceInput`, for one of a module's outputs. The module itself sees the whole sequence, so it may add
/// position embeddings.
struct ShardSequenceOutput {
  static constexpr bool kSplitsTokens = true;  ///< The ranks hold different tokens.

  size_t output = 0;  ///< Which of the module's outputs is cut.
  int64_t dim = 1;    ///< The dimension of the sequence, counted from the front.

  /// Adds the hook that cuts the output.
  void apply(const StyleSite& site) const;
  /// Makes the layers hand the sequence's length on, as an empty tensor among their outputs.
  void apply_onwards(const Layers& layers, const Group& group) const;
};

/// Cuts a named input, such as the targets or a table of RoPE, down to this rank's shard. The style applies to the
/// layer that its pattern names and to every later one, where they read that input.
struct ShardNamedInput {
  static constexpr bool kSplitsTokens = true;  ///< The ranks hold different tokens.

  std::string name;  ///< The input's name, as `Layer::read` has it.
  int64_t dim = 1;   ///< The dimension of the sequence.

  /// Does nothing, because a named input is a layer's and not a module's.
  void apply(const StyleSite& /*site*/) const {}
  /// Makes those of the layers that read the input cut it. Throws a UsageError if none does.
  void apply_onwards(const Layers& layers, const Group& group) const;
};

/// An attention module, whose first three inputs are shards of the query, the key and the value, attends over the whole
/// sequence, and returns this rank's shard of its result. The gathered keys and values are not kept for backward, which
/// gathers them again, and sums their gradients over the ranks in float32.
///
/// A `CoreAttention` gathers only the keys that its queries see, and computes one part while the next is on its way.
///
/// Any other module is written as for one process, with any mask and with RoPE or ALiBi inside it, because it is called
/// with whole sequences. Its other inputs, such as a mask, must be whole too. The other ranks' queries are ones, so
/// each position of the result may depend only on that position's query. Inside the module, `ops::attention` and
/// `at::scaled_dot_product_attention` compute only this rank's positions. Backward runs the module again, except for
/// those two operators, so a tensor that changes from call to call must be an input, and not a member.
struct ContextParallel {
  static constexpr bool kSplitsTokens = true;  ///< The ranks hold different tokens.

  int64_t dim = 1;                         ///< The dimension of the sequence in the query, the key and the value.
  std::optional<int64_t> output_dim = {};  ///< The dimension of the sequence in the result. Default: `dim`.

  /// Adds the hook that gathers the keys and the values, or gives a `CoreAttention` the group.
  void apply(const StyleSite& site) const;
};

/// Takes the place of `at::arange(length)` as the positions of a model's `length` tokens. While a context-parallel
/// model runs on shards, the function returns the positions that this rank's tokens have in the whole sequence.
at::Tensor sequence_positions(int64_t length, at::Device device = at::kCPU);

/// Returns this rank's shard of `whole`, such as the targets for its shard of the logits. The function is
/// differentiable, and does not communicate.
at::Tensor shard_sequence(const at::Tensor& whole, const Group& group, int64_t dim = 1);

/// Returns the whole sequence, in order, from every rank's `shard`. The call is collective and differentiable. A
/// shard's gradient is the sum of those that the ranks' losses give it, so if all ranks compute the same loss from the
/// result, data parallelism must average their gradients.
at::Tensor gather_sequence(const at::Tensor& shard, const Group& group, int64_t dim = 1);

}  // namespace braid
