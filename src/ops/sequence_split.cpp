#include "ops/sequence_split.h"

#include <braid/error.h>

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::detail {

std::array<Span, 2> SequenceSplit::chunks(int rank) const {
  const int64_t count = int64_t{2} * group.size();
  const auto start = [&](int64_t chunk) { return (chunk * (length / count)) + std::min(chunk, length % count); };
  const auto span = [&](int64_t chunk) { return Span{start(chunk), start(chunk + 1) - start(chunk)}; };
  return {span(rank), span(count - 1 - rank)};
}

int64_t SequenceSplit::shard_length(int rank) const { return in_shard({0, length}, rank).count; }

Span SequenceSplit::in_shard(Span span, int rank) const {
  const auto held_before = [&](int64_t position) {
    int64_t count = 0;
    for (const Span& chunk : chunks(rank)) count += std::clamp<int64_t>(position - chunk.first, 0, chunk.count);
    return count;
  };
  return {held_before(span.first), held_before(span.end()) - held_before(span.first)};
}

std::array<Span, 2> SequenceSplit::in_whole(Span span) const {
  std::array<Span, 2> parts = chunks(group.rank());
  for (Span& part : parts) {
    const int64_t first = std::clamp<int64_t>(span.first, 0, part.count);
    const int64_t end = std::clamp<int64_t>(span.end(), 0, part.count);
    span.first -= part.count;
    part = {part.first + first, end - first};
  }
  return parts;
}

at::Tensor SequenceSplit::own(const at::Tensor& whole, int64_t along) const {
  if (whole.size(along) != length) {
    throw UsageError(
        "context parallelism has cut a sequence of {} tokens, but this tensor has {} along dimension {}; give every "
        "rank of '{}' the whole sequence in each input",
        length, whole.size(along), along, group.name());
  }
  const auto [early, late] = chunks(group.rank());
  return at::cat({early.of(whole, along), late.of(whole, along)}, along);
}

}  // namespace braid::detail
