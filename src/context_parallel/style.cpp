// `ContextParallel` on a module that knows nothing of shards. The module is called with whole sequences, so its masks
// and positions are those of one process. The call is recomputed in backward, so only the shards are kept.

#include <braid/context_parallel/attends_across_ranks.h>
#include <braid/context_parallel/context_parallel.h>

#include "autograd/forward_context.h"
#include "autograd/opaque.h"
#include "autograd/recomputation.h"
#include "context_parallel/own_queries.h"
#include "context_parallel/row_exchange.h"
#include "context_parallel/sequence.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

namespace braid {
namespace {

/// The whole sequence, with this rank's queries in their places. The others are ones, which any norm can take.
at::Tensor among_ones(const at::Tensor& query, int64_t dim, const detail::SequenceSplit& split) {
  const auto ones = [&](int64_t count) {
    std::vector<int64_t> shape = query.sizes().vec();
    shape[at::maybe_wrap_dim(dim, query.dim())] = count;
    return query.new_ones({}).expand(shape);
  };
  const auto [early, late] = split.chunks(split.group.rank());
  const Tensors own = query.split_with_sizes({early.count, late.count}, dim);
  return at::cat({ones(early.first), own[0], ones(late.first - early.end()), own[1], ones(split.length - late.end())},
                 dim);
}

Tensors run_on_whole_sequence(const Hookable::Forward& inner, const std::string& name, ContextParallel style,
                              const Group& group, Tensors inputs) {
  detail::ForwardModes& modes = detail::forward_modes();
  const auto split = std::exchange(modes.sequence_split, nullptr);
  const auto put_back = c10::make_scope_exit([&, outer = std::exchange(modes.own_queries, split)] {
    modes.sequence_split = split;
    modes.own_queries = outer;
  });
  inputs[0] = among_ones(inputs[0], style.dim, *split);
  std::ranges::copy(detail::gather_whole({inputs[1], inputs[2]}, style.dim, *split, group), inputs.begin() + 1);
  const detail::WatchingAttention watching;
  const Tensors outputs = inner(std::move(inputs));
  const int64_t dim = style.output_dim.value_or(style.dim);
  if (outputs.size() != 1 || outputs[0].dim() <= std::max(dim, -dim - 1) || outputs[0].size(dim) != split->length) {
    throw UsageError(
        "{} is ContextParallel, and must return one tensor with the sequence in dimension {}; if the result has it "
        "elsewhere, set the style's output_dim",
        name, dim);
  }
  return {split->own(outputs[0], dim)};
}

}  // namespace

void ContextParallel::apply(const StyleSite& site) const {
  if (auto* const module = dynamic_cast<AttendsAcrossRanks*>(&site.module)) {
    if (dim != 1 || output_dim.value_or(1) != 1)
      throw UsageError("'{}' has the sequence in dimension 1; leave the dims of its ContextParallel unset", site.name);
    if (site.group.size() > 1) module->context_group = site.group;
    return;
  }
  site.wrap([style = *this, name = fmt::format("'{}'", site.name), group = site.group, module = &site.module](
                const Hookable::Forward& inner, Tensors inputs) {
    if (inputs.size() < 3) {
      throw UsageError("{} is ContextParallel, and must take the query, the key and the value, but got {} tensors",
                       name, inputs.size());
    }
    if (group.size() == 1) return inner(std::move(inputs));
    detail::running_split(name, at::TensorList(inputs).slice(0, 3), style.dim, group);
    const detail::RecomputedFunction function{
        .name = name,
        .forward = std::bind_front(run_on_whole_sequence, inner, name, style, group),
        .buffers = [module] { return module->buffers(); },
        .keeps_products = true,
        .kept_operators = "attention"};
    const auto shared = std::make_shared<const detail::RecomputedFunction>(function);
    return detail::call_opaque(*module, std::bind_front(detail::call_recomputed, shared), std::move(inputs));
  });
}

}  // namespace braid
