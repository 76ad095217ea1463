#pragma once

#include "ops/kernels.h"
#include "ops/segments.h"
#include "ops/sequence_split.h"

#include <functional>
#include <optional>
#include <vector>

namespace braid::detail {

/// Cuts the attention of a whole sequence into those of spans of its queries.
class QuerySpans {
 public:
  explicit QuerySpans(ops::AttentionOptions whole);

  /// The keys from the first that any of the queries sees to the last.
  Span keys_of(Span queries) const;
  /// The options for the queries, over their `keys_of`.
  ops::AttentionOptions options_of(Span queries) const;

 private:
  ops::AttentionOptions whole_;
  std::optional<std::vector<ops::detail::Segment>> segments_;
};

/// Returns `AttentionOptions::dropout_mask` for some positions of the whole sequence.
using DrawDropout = std::function<at::Tensor(Span queries, Span keys)>;

/// `ops::attention` of a whole sequence, on this rank's shards of the query, the key and the value. `whole` has the
/// RoPE table and the segments of the whole sequence, and no mask. `draw` is null without dropout. Collective.
at::Tensor split_attention(const ops::detail::Qkv& shards, const ops::AttentionOptions& whole, const DrawDropout& draw,
                           const SequenceSplit& split, const Group& group);

}  // namespace braid::detail
