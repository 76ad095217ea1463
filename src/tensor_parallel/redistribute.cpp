#include <braid/error.h>
#include <braid/tensor_parallel/partition.h>
#include <braid/tensor_parallel/redistribute.h>

#include "autograd/forward_context.h"
#include "autograd/opaque.h"
#include "comm/static_graph.h"
#include "tensor_parallel/collectives.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace braid {
namespace {

using Lengths = std::vector<int64_t>;

/// A distribution with all that moving a tensor into it or out of it takes.
struct Spread {
  Distribution::Kind kind;
  int64_t dim = 0;
  Lengths lengths;  // Of the ranks' shards.
};

std::string describe(const Spread& spread) {
  return fmt::format("{} {} {}", static_cast<int>(spread.kind), spread.dim, spread.lengths);
}

int64_t total(const Lengths& lengths, size_t count = SIZE_MAX) {
  return std::reduce(lengths.begin(), lengths.begin() + std::min(count, lengths.size()));
}

at::Tensor own_shard(const at::Tensor& whole, const Spread& spread, const Group& group) {
  return whole.narrow(spread.dim, total(spread.lengths, group.rank()), spread.lengths[group.rank()]);
}

std::vector<int64_t> shape_with(const at::Tensor& tensor, int64_t dim, int64_t length) {
  std::vector<int64_t> shape = tensor.sizes().vec();
  shape[dim] = length;
  return shape;
}

// Collectives take equal parts end to end: [rank, ...], with each shard padded to the longest.
at::Tensor blank_stack(const at::Tensor& like, const Spread& spread) {
  std::vector<int64_t> shape = shape_with(like, spread.dim, std::ranges::max(spread.lengths));
  shape.insert(shape.begin(), std::ssize(spread.lengths));
  return std::ranges::min(spread.lengths) == shape[1 + spread.dim] ? like.new_empty(shape) : like.new_zeros(shape);
}

Tensors shards_in(const at::Tensor& stack, const Spread& spread) {
  Tensors shards = stack.unbind();
  for (size_t rank = 0; rank < shards.size(); ++rank)
    shards[rank] = shards[rank].narrow(spread.dim, 0, spread.lengths[rank]);
  return shards;
}

// Equal shards already lie end to end within each index of the dimensions before theirs, such as each sample. Shared
// memory takes a list of such runs as fast as one tensor, so a few of them need no stack and no copies.
bool needs_stack(const at::Tensor& tensor, const Spread& spread, const Group& group) {
  constexpr int64_t kMostRuns = 64;
  const auto [shortest, longest] = std::ranges::minmax(spread.lengths);
  return group.backend() != Backend::Shm || !tensor.is_cpu() || shortest != longest || tensor.numel() == 0 ||
         c10::multiply_integers(tensor.sizes().slice(0, spread.dim)) > kMostRuns;
}

Tensors runs_of(const at::Tensor& tensor, const Spread& spread) {
  return tensor.contiguous().view({c10::multiply_integers(tensor.sizes().slice(0, spread.dim)), -1}).unbind();
}

at::Tensor join_shards(const at::Tensor& shard, const Spread& from, const Group& group) {
  if (!needs_stack(shard, from, group)) {
    at::Tensor whole = shard.new_empty(shape_with(shard, from.dim, total(from.lengths)));
    group.all_gather(runs_of(whole, from), runs_of(shard, from)).wait();
    return whole;
  }
  const at::Tensor stack = blank_stack(shard, from);
  const Tensors shards = shards_in(stack, from);
  shards[group.rank()].copy_(shard);
  group.all_gather(stack, stack[group.rank()]).wait();
  return at::cat(shards, from.dim);
}

// Shared memory adds in rank order, and two terms have only one. Over Gloo we do so too, so that a run on CPUs has the
// same bits on every backend. NCCL's order follows the hardware and the size, and is replaced only on request. The
// traffic is that of a ring.
bool needs_own_order(const Group& group) {
  const bool is_asked = group.backend() == Backend::Nccl && at::globalContext().deterministicAlgorithms();
  return (group.backend() == Backend::Gloo || is_asked) && group.size() > 2;
}

at::Tensor sum_to_shards(const at::Tensor& term, const Spread& to, const Group& group) {
  if (!needs_stack(term, to, group)) {
    at::Tensor sum = term.new_empty(shape_with(term, to.dim, to.lengths.front()));
    group.reduce_scatter(runs_of(sum, to), runs_of(term, to)).wait();
    return sum;
  }
  const at::Tensor stack = blank_stack(term, to);
  Tensors shards = shards_in(stack, to);
  at::split_with_sizes_copy_out(shards, term, to.lengths, to.dim);
  at::Tensor sum;
  if (!needs_own_order(group)) {
    sum = at::empty_like(stack[0]);
    group.reduce_scatter(sum, stack).wait();
  } else {
    const at::Tensor terms = at::empty_like(stack);
    group.all_to_all(terms, stack).wait();
    sum = terms[0].to(at::toOpMathType(term.scalar_type()));
    for (int rank = 1; rank < group.size(); ++rank) sum += terms[rank];
  }
  return sum.narrow(to.dim, 0, to.lengths[group.rank()]).to(term.scalar_type()).contiguous();
}

Spread even_spread(int64_t length, int64_t dim, const Group& group) {
  Spread spread{Distribution::Kind::Sharded, dim};
  for (int rank = 0; rank < group.size(); ++rank)
    spread.lengths.push_back(even_part(length, rank, group.size()).length);
  return spread;
}

at::Tensor sum_everywhere(const at::Tensor& term, const Group& group) {
  if (needs_own_order(group)) {
    const Spread flat = even_spread(term.numel(), 0, group);
    return join_shards(sum_to_shards(term.flatten(), flat, group), flat, group).view(term.sizes());
  }
  at::Tensor sum = term.clone(at::MemoryFormat::Contiguous);
  group.all_reduce(sum).wait();
  return sum;
}

// Never returns a view of `part`, unless the two are the same.
at::Tensor convert(const at::Tensor& part, const Spread& from, const Spread& to, const Group& group) {
  using enum Distribution::Kind;
  if (from.kind == to.kind && from.dim == to.dim) return part;
  if (from.kind == Partial) return to.kind == Sharded ? sum_to_shards(part, to, group) : sum_everywhere(part, group);
  if (from.kind == Sharded && to.kind == Partial) {
    at::Tensor term = part.new_zeros(shape_with(part, from.dim, total(from.lengths)));
    own_shard(term, from, group).copy_(part);
    return term;
  }
  if (to.kind == Partial) return group.rank() == 0 ? part.clone() : at::zeros_like(part);
  const at::Tensor whole = from.kind == Sharded ? join_shards(part, from, group) : part;
  return to.kind == Sharded ? own_shard(whole, to, group).clone(at::MemoryFormat::Contiguous) : whole;
}

struct RedistributeBackward : detail::Node {
  RedistributeBackward(Spread from, Spread to, Group group)
      : from(std::move(from)), to(std::move(to)), group(std::move(group)) {}

  // A rank that got no gradient must still take part.
  Tensors apply(Tensors&& gradients) override {
    if (at::GradMode::is_enabled()) {
      throw UsageError("redistribute has no second derivative; run backward without create_graph");
    }
    return {convert(gradients[0].defined() ? gradients[0] : input_metadata(0).zeros_like(), from, to, group)};
  }

  Spread from;
  Spread to;
  Group group;
};

// `result` must be a new tensor without history.
at::Tensor with_backward(at::Tensor result, const at::Tensor& input, Spread from, Spread to, const Group& group) {
  if (!at::GradMode::is_enabled() || !input.requires_grad()) return result;
  const auto node = detail::make_node<RedistributeBackward>(std::move(from), std::move(to), group);
  node->set_next_edges(detail::gradient_edges(input));
  detail::set_history(result, node);
  return result;
}

// Each rank's term of a sum gets the whole gradient. For a replicated tensor see region.h.
Spread of_gradient(Spread spread) {
  using enum Distribution::Kind;
  if (spread.kind == Sharded) return spread;
  return {spread.kind == Replicated && detail::forward_modes().tensor_parallel ? Partial : Replicated};
}

Distribution with_dim_wrapped(Distribution distribution, const at::Tensor& part) {
  if (distribution.kind != Distribution::Kind::Sharded) return {distribution.kind};
  if (distribution.dim < -part.dim() || distribution.dim >= part.dim()) {
    throw UsageError("a tensor of {} dimensions cannot be sharded along dimension {}", part.dim(), distribution.dim);
  }
  distribution.dim = (distribution.dim + part.dim()) % part.dim();
  return distribution;
}

/// The length of the running forward's `sharded_sequence`, or null if the distribution is none.
std::optional<int64_t>* sequence_length(Distribution distribution) {
  detail::ForwardModes& modes = detail::forward_modes();
  return distribution.is_sequence && modes.in_forward ? &modes.sequence_length : nullptr;
}

Spread source_spread(const at::Tensor& part, Distribution from, const Group& group) {
  if (from.kind != Distribution::Kind::Sharded) return {from.kind};
  const int64_t own = part.size(from.dim);
  std::optional<int64_t>* const whole = sequence_length(from);
  if (whole == nullptr) return {from.kind, from.dim, detail::exchange_lengths(own, group)};
  if (!*whole) *whole = total(detail::exchange_lengths(own, group));
  Spread spread = even_spread(**whole, from.dim, group);
  if (spread.lengths[group.rank()] == own) return spread;
  throw UsageError(
      "rank {} has {} positions of a sharded_sequence of {}, but its part is {}; use sharded({}) for a "
      "dimension whose length changes",
      group.rank(), own, **whole, spread.lengths[group.rank()], from.dim);
}

Spread target_spread(const at::Tensor& part, Distribution to, const Group& group) {
  if (to.kind != Distribution::Kind::Sharded) return {to.kind};
  if (std::optional<int64_t>* const whole = sequence_length(to)) *whole = part.size(to.dim);
  return even_spread(part.size(to.dim), to.dim, group);
}

at::Tensor convert_with_backward(const at::Tensor& part, const Spread& from, const Spread& to, const Group& group) {
  const auto run = [from, to, group](const Tensors& parts) {
    const at::Tensor result = convert(parts[0].detach(), from, to, group).variable_data();
    return Tensors{with_backward(result, parts[0], of_gradient(to), of_gradient(from), group)};
  };
  const std::string description =
      fmt::format("redistribute on '{}' from {} to {}", group.name(), describe(from), describe(to));
  return detail::call_opaque(description, run, {part})[0];
}

}  // namespace

at::Tensor redistribute(const at::Tensor& part, Distribution from, Distribution to, const Group& group) {
  from = with_dim_wrapped(from, part);
  to = with_dim_wrapped(to, part);
  if ((from.kind == to.kind && from.dim == to.dim) || group.size() == 1) return part;
  const Spread source = source_spread(part, from, group);
  return convert_with_backward(part, source, target_spread(part, to, group), group);
}

at::Tensor detail::gather_shards(const at::Tensor& shard, int64_t dim, Lengths lengths, const Group& group) {
  if (group.size() == 1) return shard;
  const Spread source{Distribution::Kind::Sharded, at::maybe_wrap_dim(dim, shard.dim()), std::move(lengths)};
  return convert_with_backward(shard, source, {Distribution::Kind::Replicated}, group);
}

at::Tensor detail::stack_over_ranks(const Group& group, const at::Tensor& own) {
  const auto gather = [group](const Tensors& parts) {
    const at::Tensor stack = at::empty(shape_with(parts[0].unsqueeze(0), 0, group.size()), parts[0].options());
    group.all_gather(stack, parts[0].contiguous()).wait();
    return Tensors{stack};
  };
  return call_opaque("stack over " + group.name(), gather, {own.detach()})[0];
}

std::vector<int64_t> detail::exchange_lengths(int64_t length, const Group& group) {
  at::Tensor all = at::empty({group.size()}, at::kLong);
  if (!StaticGraph::recall(fmt::format("the lengths of the shards on '{}'", group.name()), at::tensor(length), all)) {
    std::ranges::transform(group.all_gather_text(std::to_string(length)), all.mutable_data_ptr<int64_t>(),
                           [](const std::string& text) { return std::stoll(text); });
  }
  const auto* const first = all.const_data_ptr<int64_t>();
  return {first, first + group.size()};
}

at::Tensor detail::redistribute_gradient(const at::Tensor& part, Distribution from, Distribution to,
                                         const Group& group) {
  if (!part.defined() || !part.requires_grad()) return part;
  const auto mark = [from, to, group](const Tensors& parts) {
    return Tensors{with_backward(parts[0].detach(), parts[0], {from.kind}, {to.kind}, group)};
  };
  return call_opaque("redistribute a gradient", mark, {part})[0];
}

}  // namespace braid
