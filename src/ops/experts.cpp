// `sort_by_expert` and `combine_experts`. Each is the other's backward: both sum the rows at given places.

#include <braid/error.h>
#include <braid/ops/experts.h>

#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain_experts.h"
#include "ops/recording.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <span>

namespace braid::ops {
namespace detail {
namespace {

/// Returns `indices` contiguous, once they are known to be int64 on the device of `rows`, and from -1 to `count - 1`.
/// A GPU checks their values itself, so that the host does not wait.
at::Tensor checked_places(std::string_view what, const at::Tensor& indices, const at::Tensor& rows, int64_t count) {
  if (indices.scalar_type() != at::kLong || indices.device() != rows.device()) {
    throw UsageError("{} must be Long on {}, but are {} on {}", what, rows.device().str(),
                     c10::toString(indices.scalar_type()), indices.device().str());
  }
  at::Tensor result = indices.contiguous();
  const auto rule = [&] { return fmt::format("{} must be from 0 to {}, or -1 for none", what, count - 1); };
  if (result.is_cpu()) {
    for (const int64_t index : std::span(result.const_data_ptr<int64_t>(), result.numel())) {
      if (index < -1 || index >= count) throw UsageError("{}, but one is {}", rule(), index);
    }
  } else if (!result.is_meta()) {
    at::_assert_async((result.clamp(-1, count - 1) == result).all(), rule());
  }
  return result;
}

void check_distinct(const at::Tensor& places, int64_t rows) {
  std::vector<bool> is_taken(rows);
  for (const int64_t place : std::span(places.const_data_ptr<int64_t>(), places.numel())) {
    if (place < 0) continue;
    if (is_taken[place]) throw UsageError("combine_experts' places must all differ, but row {} is at two", place);
    is_taken[place] = true;
  }
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> sort_by_expert_op(const at::Tensor& input, const at::Tensor& any_choices,
                                                                 int64_t experts) {
  expect_layout("sort_by_expert's input", input, input.dim() == 2, "[tokens, dim]");
  expect_layout("sort_by_expert's choices", any_choices, any_choices.dim() == 2 && any_choices.size(0) == input.size(0),
                fmt::format("[{}, active]", input.size(0)));
  if (experts < 0) throw UsageError("sort_by_expert's number of experts must be 0 or more, but is {}", experts);
  const at::Tensor choices = checked_places("sort_by_expert's choices", any_choices, input, experts);
  const Kernels* kernels = choices.numel() > 0 ? kernels_for(input) : nullptr;
  if (kernels == nullptr) {
    const RowOrder order = plain::order_by_expert(choices, experts);
    return {plain::rows_at(input, order.tokens), order.counts, order.places};
  }

  Recording recording("SortByExpertBackward", input);
  const RowOrder order = kernels->order_by_expert(choices, experts);
  const auto sort = [kernels, tokens = order.tokens.unsqueeze(1)](const at::Tensor& unsorted) {
    return kernels->sum_rows_at(unsorted, tokens, {}, {});
  };
  if (recording.records() && kernels->prefers_recomputing()) {
    const Recipe of_input = Backward::recipe_for(input);
    recording.output_recipe = of_input ? [=] { return sort(of_input()); } : recipe_from(input, sort);
  }
  const auto backward = [kernels](Backward& node, const at::Tensor& grad) {
    return Gradients{kernels->sum_rows_at(grad, node.saved(0), {}, {})};
  };
  return {recording.finish(sort(input), {order.places}, backward), order.counts, order.places};
}

/// The gradient of the `rows` rows that were combined: each is its token's gradient times its weight.
at::Tensor spread_to_rows(const Kernels& kernels, const at::Tensor& grad, const at::Tensor& places,
                          const at::Tensor& weights, int64_t rows) {
  // The places of -1 all go to one row more.
  const at::Tensor row_of = places.flatten().remainder(rows + 1);
  const at::Tensor choice_of = places.new_full({rows + 1}, -1)
                                   .scatter_(0, row_of, at::arange(places.numel(), places.options()))
                                   .slice(0, 0, rows);
  return kernels.sum_rows_at(grad, choice_of.div(places.size(1), "floor").unsqueeze(1),
                             weights.flatten().index_select(0, choice_of.clamp_min(0)).unsqueeze(1), {});
}

at::Tensor combine_experts_op(const at::Tensor& rows, const at::Tensor& any_places, const at::Tensor& weights,
                              const OptionalTensor& optional_residual) {
  const at::Tensor residual = optional_residual.value_or(at::Tensor());
  expect_layout("combine_experts' rows", rows, rows.dim() == 2, "[rows, dim]");
  expect_layout("combine_experts' places", any_places, any_places.dim() == 2, "[tokens, active]");
  expect_shape("combine_experts' weights", weights, any_places.sizes());
  expect_shape("combine_experts' residual", residual, {any_places.size(0), rows.size(1)});
  const int64_t count = rows.size(0);
  const at::Tensor places = checked_places("combine_experts' places", any_places, rows, count);
  if (places.is_cpu()) check_distinct(places, count);
  const Kernels* kernels = kernels_for({rows, residual});
  if (kernels == nullptr || kernels != kernels_for(weights))
    return plain::combine_experts(rows, places, weights, residual);

  Recording recording("CombineExpertsBackward", {rows, weights, residual});
  const auto backward = [kernels, count](Backward& node, const at::Tensor& grad) {
    const at::Tensor where = node.saved(1);
    return Gradients{node.needs(0) ? spread_to_rows(*kernels, grad, where, widen(node.saved(2)), count) : at::Tensor(),
                     node.needs(1) ? kernels->dot_rows_at(node.saved(0), where, grad) : at::Tensor(),
                     node.needs(2) ? grad : at::Tensor()};
  };
  return recording.finish(kernels->sum_rows_at(rows, places, widen(weights), residual),
                          {weights.requires_grad() ? rows : at::Tensor(), places, weights}, backward);
}

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def("sort_by_expert(Tensor input, Tensor choices, int experts) -> (Tensor, Tensor, Tensor)",
              sort_by_expert_op);
  library.def("combine_experts(Tensor rows, Tensor places, Tensor weights, Tensor? residual) -> Tensor",
              combine_experts_op);
}

}  // namespace
}  // namespace detail

SortedTokens sort_by_expert(const at::Tensor& input, const at::Tensor& choices, int64_t experts) {
  auto [rows, counts, places] =
      detail::dispatch<detail::sort_by_expert_op>("braid::sort_by_expert", input, choices, experts);
  return {std::move(rows), std::move(counts), std::move(places)};
}

at::Tensor combine_experts(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights,
                           const at::Tensor& residual) {
  return detail::dispatch<detail::combine_experts_op>("braid::combine_experts", rows, places, weights,
                                                      detail::if_defined(residual));
}

}  // namespace braid::ops
