#include "nn/partial_sums.h"

#include "nn/parameter_state.h"
#include "nn/stock_calls.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace braid::detail {
namespace {

// The group of the parameter's n-th partial axis, if it has so many.
const Group* partial_axis(const Parameter& parameter, int n) {
  if (!parameter.local().requires_grad()) return nullptr;
  for (const Placement& on : parameter.placements()) {
    if (on.partial && on.group.size() > 1 && n-- == 0) return &on.group;
  }
  return nullptr;
}

Future sum_gradients(const Group& group, Parameters parameters) {
  std::ranges::sort(parameters, {}, &Parameter::name);
  Tensors terms;
  std::vector<int32_t> has_gradient;
  for (const Parameter& parameter : parameters) {
    const at::Tensor& gradient = parameter.local().grad();
    has_gradient.push_back(gradient.defined() ? 1 : 0);
    terms.push_back(gradient.defined() ? gradient.to_dense()
                                       : at::zeros_like(parameter.local(), gradient_dtype(parameter)));
  }
  terms.push_back(at::tensor(has_gradient));
  const Future summed = group.all_reduce(terms);
  // A rank that has every gradient need not wait to hear which the others have.
  const bool has_all = std::ranges::count(has_gradient, 0) == 0;
  return (has_all ? summed.device_part() : summed).then([parameters, terms, has_all] {
    const auto* ranks_with_gradient = terms.back().const_data_ptr<int32_t>();
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (has_all || ranks_with_gradient[i] > 0) parameters[i].local().mutable_grad() = terms[i];
    }
  });
}

}  // namespace

void begin_partial_sums(const Parameters& parameters) {
  const auto elsewhere = [](const Placement& on) { return on.partial && on.group.rank() != 0; };
  for (const Parameter& parameter : parameters) {
    const at::Tensor& gradient = parameter.local().grad();
    if (gradient.defined() && partial_axis(parameter, 0) != nullptr &&
        std::ranges::any_of(parameter.placements(), elsewhere)) {
      gradient.zero_();
    }
  }
}

void finish_partial_sums(const Parameters& parameters) {
  for (int axis = 0;; ++axis) {
    std::vector<std::pair<Group, Parameters>> by_group;
    for (const Parameter& parameter : parameters) {
      const Group* group = partial_axis(parameter, axis);
      if (group == nullptr) continue;
      const auto known = std::ranges::find(by_group, *group, &std::pair<Group, Parameters>::first);
      (known == by_group.end() ? by_group.emplace_back(*group, Parameters()) : *known).second.push_back(parameter);
    }
    if (by_group.empty()) break;

    std::vector<Future> sums;
    sums.reserve(by_group.size());
    for (auto& [group, members] : by_group) sums.push_back(sum_gradients(group, std::move(members)));
    Future::all(std::move(sums)).wait();
  }
  for (const Parameter& parameter : parameters) mark_gradient_if_sharded(parameter);
}

}  // namespace braid::detail
