#include <braid/error.h>
#include <braid/expert_parallel/expert_parallel.h>

#include "autograd/opaque.h"
#include "expert_parallel/route.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

namespace braid {
namespace {

constexpr size_t kCounts = 1;  // The place of the counts among the module's inputs.

/// The length that all of the module's parameters have on dimension 0.
int64_t count_experts(const StyleSite& site) {
  const Parameters all = parameters(site.module, site.name);
  if (all.empty())
    throw UsageError("ExpertParallel needs the module of the experts, but '{}' has no parameter", site.name);
  for (const Parameter& parameter : all) {
    if (!parameter.shape().empty() && parameter.shape()[0] == all.front().shape()[0]) continue;
    throw UsageError(
        "every parameter of '{}' must have the experts on dimension 0, but '{}' has shape {} and '{}' has {}; stack "
        "the experts' weights, and keep what they share outside the module",
        site.name, all.front().name(), all.front().shape().vec(), parameter.name(), parameter.shape().vec());
  }
  const int64_t experts = all.front().shape()[0];
  for (const auto& buffer : site.module.named_buffers()) {
    if (buffer.value().dim() == 0 || buffer.value().size(0) != experts) continue;
    throw UsageError(
        "buffer '{}' of '{}' has a row for each expert, but ExpertParallel cuts only parameters; register it as a "
        "parameter without a gradient. If '{}' is the router, give the style to the module of the experts instead",
        buffer.key(), site.name, site.name);
  }
  if (experts < site.group.size()) {
    throw UsageError("'{}' has {} experts, but each of the {} ranks of '{}' needs one; use a group of at most {} ranks",
                     site.name, experts, site.group.size(), site.group.name(), experts);
  }
  return experts;
}

void check_inputs(const std::string& name, int64_t experts, const Tensors& inputs) {
  const bool has_counts = inputs.size() > kCounts && inputs[kCounts].defined() &&
                          inputs[kCounts].scalar_type() == at::kLong && inputs[kCounts].sizes().equals({experts});
  if (!has_counts || !inputs[0].defined() || inputs[0].dim() == 0) {
    throw UsageError(
        "under ExpertParallel, '{}' takes rows that are sorted by expert, and then int64 counts of shape [{}], as "
        "ops::sort_by_expert returns them",
        name, experts);
  }
  for (size_t i = kCounts + 1; i < inputs.size(); ++i) {
    if (!inputs[i].defined() || (inputs[i].dim() > 0 && inputs[i].size(0) == inputs[0].size(0))) continue;
    throw UsageError("input {} of '{}' has shape {}, but travels with the rows, and so needs {} of them", i, name,
                     inputs[i].sizes().vec(), inputs[0].size(0));
  }
}

Tensors run_experts(const std::string& name, int64_t experts, const Group& group, const Hookable::Forward& inner,
                    Tensors inputs) {
  check_inputs(name, experts, inputs);
  const auto route = std::make_shared<detail::Route>(inputs[kCounts], inputs[0], group, name);
  // A rank without rows runs one of zeros. Its graph then has every collective that the other ranks' graphs have, and
  // its experts get the gradient of zeros that they would have in one process.
  const bool is_idle = route->arriving_rows() == 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i == kCounts || !inputs[i].defined()) continue;
    inputs[i] = route->to_experts(inputs[i]);
    if (is_idle) inputs[i] = inputs[i].sum(0, /*keepdim=*/true, inputs[i].scalar_type());
  }
  inputs[kCounts] = route->own_counts();
  if (is_idle) inputs[kCounts].narrow(0, 0, 1).fill_(1);
  const int64_t rows = inputs[0].size(0);

  Tensors outputs = inner(std::move(inputs));
  for (at::Tensor& output : outputs) {
    if (output.dim() == 0 || output.size(0) != rows) {
      throw UsageError("'{}' got {} rows, but returned a tensor of shape {}; return one row for each", name, rows,
                       output.sizes().vec());
    }
    output = route->from_experts(is_idle ? output.narrow(0, 0, 0) : output);
  }
  return outputs;
}

}  // namespace

void ExpertParallel::apply(const StyleSite& site) const {
  const int64_t experts = count_experts(site);
  if (site.group.size() == 1) return;
  for (const Parameter& parameter : parameters(site.module, site.name)) site.shard(parameter, 0, even_part);
  site.wrap([experts, name = site.name, group = site.group, module = &site.module](const Hookable::Forward& inner,
                                                                                   Tensors inputs) {
    return detail::call_opaque(*module, std::bind_front(run_experts, name, experts, group, inner), std::move(inputs));
  });
}

}  // namespace braid
