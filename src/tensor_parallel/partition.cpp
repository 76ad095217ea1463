#include <braid/error.h>
#include <braid/tensor_parallel/partition.h>

#include <algorithm>

namespace braid {
namespace {

Range own_query_heads(int64_t heads, int64_t kv_heads, int rank, int ranks) {
  const int64_t run = heads / kv_heads;
  if (kv_heads >= ranks) {
    const Range runs = even_part(kv_heads, rank, ranks);
    return {runs.start * run, runs.length * run};
  }
  for (int kv_head = 0;; ++kv_head) {
    const Range sharing = even_part(ranks, kv_head, static_cast<int>(kv_heads));
    if (rank >= sharing.start + sharing.length) continue;
    const Range own = even_part(run, static_cast<int>(rank - sharing.start), static_cast<int>(sharing.length));
    return {(kv_head * run) + own.start, own.length};
  }
}

// One head of the dimension serves `unit` query heads.
Partition by_heads(int64_t heads, int64_t kv_heads, bool key_value) {
  if (kv_heads < 1 || heads < 1 || heads % kv_heads != 0) {
    throw UsageError("the {} query heads must be a positive multiple of the {} key and value heads", heads, kv_heads);
  }
  return [heads, kv_heads, unit = key_value ? heads / kv_heads : 1](int64_t length, int rank, int ranks) -> Range {
    const int64_t count = heads / unit;
    if (length % count != 0) throw UsageError("a dimension of length {} cannot hold {} equal heads", length, count);
    const Range own = own_query_heads(heads, kv_heads, rank, ranks);
    return {own.start / unit * (length / count), (own.length + unit - 1) / unit * (length / count)};
  };
}

}  // namespace

Range even_part(int64_t length, int rank, int ranks) {
  const int64_t longer = length % ranks;
  return {(rank * (length / ranks)) + std::min<int64_t>(rank, longer), (length / ranks) + (rank < longer ? 1 : 0)};
}

Partition query_heads(int64_t heads, int64_t kv_heads) { return by_heads(heads, kv_heads, /*key_value=*/false); }

Partition key_value_heads(int64_t heads, int64_t kv_heads) { return by_heads(heads, kv_heads, /*key_value=*/true); }

}  // namespace braid
