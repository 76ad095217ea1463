#include "context_parallel/row_exchange.h"

#include "ops/recording.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <numeric>

namespace braid::detail {

RowExchange::RowExchange(const SequenceSplit& split, Group group, const std::vector<Span>& wanted)
    : group_(std::move(group)), chunk_rows_(2 * wanted.size()) {
  const Span own = wanted[group_.rank()];
  const auto rows_in = [own](Span chunk) {
    return std::max<int64_t>(std::min(own.end(), chunk.end()) - std::max(own.first, chunk.first), 0);
  };
  for (int rank = 0; rank < group_.size(); ++rank) {
    sent_rows_.push_back(sent_.emplace_back(split.in_shard(wanted[rank], group_.rank())).count);
    const auto [early, late] = split.chunks(rank);
    chunk_rows_[rank] = rows_in(early);
    chunk_rows_.rbegin()[rank] = rows_in(late);
    received_rows_.push_back(rows_in(early) + rows_in(late));
  }
}

RowExchange::RowExchange(const SequenceSplit& split, const Group& group)
    : RowExchange(split, group, std::vector<Span>(group.size(), {0, split.length})) {}

RowExchange::Pending RowExchange::start(const Tensors& parts, at::IntArrayRef output_rows,
                                        at::IntArrayRef input_rows) const {
  const at::Tensor input = at::cat(parts).contiguous();
  std::vector<int64_t> shape = input.sizes().vec();
  shape[0] = std::reduce(output_rows.begin(), output_rows.end());
  const at::Tensor output = input.new_empty(shape);
  return {group_.all_to_all(output, input, output_rows, input_rows), output, input};
}

RowExchange::Pending RowExchange::start_gather(const at::Tensor& shard) const {
  Tensors parts;
  for (const Span& span : sent_) parts.push_back(span.of(shard, 0));
  return start(parts, received_rows_, sent_rows_);
}

at::Tensor RowExchange::finish_gather(const Pending& pending) const {
  pending.future.wait();
  const Tensors by_rank = pending.rows.split_with_sizes(received_rows_);
  Tensors chunks(chunk_rows_.size());
  for (int rank = 0; rank < group_.size(); ++rank) {
    chunks[rank] = by_rank[rank].slice(0, 0, chunk_rows_[rank]);
    chunks.rbegin()[rank] = by_rank[rank].slice(0, chunk_rows_[rank]);
  }
  return at::cat(chunks);
}

RowExchange::Pending RowExchange::start_return(const at::Tensor& terms) const {
  const Tensors chunks = terms.split_with_sizes(chunk_rows_);
  Tensors parts;
  for (int rank = 0; rank < group_.size(); ++rank) parts.insert(parts.end(), {chunks[rank], chunks.rbegin()[rank]});
  return start(parts, sent_rows_, received_rows_);
}

void RowExchange::finish_return(const Pending& pending, const at::Tensor& total) const {
  pending.future.wait();
  const Tensors by_rank = pending.rows.split_with_sizes(sent_rows_);
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (sent_[rank].count > 0) sent_[rank].of(total, 0).add_(by_rank[rank]);
  }
}

Tensors gather_whole(const Tensors& shards, int64_t dim, const SequenceSplit& split, const Group& group) {
  const RowExchange exchange(split, group);
  std::vector<RowExchange::Pending> pending;
  for (const at::Tensor& shard : shards) pending.push_back(exchange.start_gather(shard.detach().movedim(dim, 0)));
  Tensors wholes;
  for (const at::Tensor& shard : shards) {
    ops::detail::Recording recording("GatherSequenceBackward", shard);
    const at::Tensor whole = exchange.finish_gather(pending[wholes.size()]).movedim(0, dim).contiguous();
    wholes.push_back(recording.finish(
        whole, {}, [=, shape = shard.sizes().vec()](ops::detail::Backward& /*node*/, const at::Tensor& grad) {
          const at::Tensor total = grad.new_zeros(shape, at::toOpMathType(grad.scalar_type()));
          exchange.finish_return(exchange.start_return(grad.movedim(dim, 0)), total.movedim(dim, 0));
          return Tensors{total.to(grad.scalar_type())};
        }));
  }
  return wholes;
}

}  // namespace braid::detail
