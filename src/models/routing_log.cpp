// The counts are kept outside the routers. In a buffer, DDP would overwrite them with those of rank 0, and checkpoints
// would save them.

#include <braid/error.h>
#include <braid/models/routing_log.h>

#include "models/log_routing.h"
#include "ops/dispatch.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <cmath>

namespace braid {
namespace {

using ops::detail::OptionalTensor;

constexpr int64_t kBalanceSums = 2;

std::vector<RoutingLog*>& open_logs() {
  thread_local std::vector<RoutingLog*> logs;
  return logs;
}

}  // namespace

struct RoutingLogAccess {
  // The tracer tries an operator out without gradients, and a recomputation runs inside backward.
  static void add(std::string_view name, const at::Tensor& counts, const at::Tensor& balance, const at::Tensor& choices,
                  const OptionalTensor& token_mask, const OptionalTensor& bias) {
    if (open_logs().empty() || !at::GradMode::is_enabled() || detail::in_backward()) return;
    // Doubles add multiples of this exactly, and so in any order.
    constexpr double kGrid = 0x1p-22;
    const at::Tensor sums = at::cat({counts.to(at::kDouble), (balance.detach() / kGrid).round() * kGrid}, 1).sum(0);
    for (RoutingLog* const log : open_logs()) {
      RoutingLog::Entry& entry = log->routers_[std::string(name)];
      if (entry.sums.defined() && (entry.sums.sizes() != sums.sizes() || entry.bias.defined() != bias.has_value() ||
                                   (bias && !entry.bias.is_same(*bias)))) {
        throw UsageError("two routers are named '{}', so a RoutingLog cannot tell them apart; give each its own name",
                         name);
      }
      entry.sums = entry.sums.defined() ? entry.sums + sums : sums;
      entry.bias = bias.value_or(at::Tensor());
      if (!log->keeps_choices_) continue;
      entry.choices.push_back(choices);
      entry.token_masks.push_back(token_mask.value_or(at::Tensor()));
    }
  }
};

// An operator, so that a trace has it.
TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def("log_routing(str name, Tensor counts, Tensor balance, Tensor choices, Tensor? mask, Tensor? bias) -> ()",
              RoutingLogAccess::add);
}

void detail::log_routing(const std::string& name, const at::Tensor& counts, const at::Tensor& balance,
                         const at::Tensor& choices, const at::Tensor& token_mask, const at::Tensor& bias) {
  ops::detail::dispatch<RoutingLogAccess::add>("braid::log_routing", std::string_view(name), counts, balance, choices,
                                               ops::detail::if_defined(token_mask), ops::detail::if_defined(bias));
}

at::Tensor RoutingLog::Entry::counts() const { return sums.slice(0, 0, -kBalanceSums); }

at::Tensor RoutingLog::Entry::balance_loss() const { return sums[-2] / sums[-1].masked_fill(sums[-1] == 0, 1); }

RoutingLog::RoutingLog(bool keeps_choices) : keeps_choices_(keeps_choices) { open_logs().push_back(this); }

RoutingLog::~RoutingLog() { std::erase(open_logs(), this); }

void RoutingLog::sum_over(const Group& group) {
  std::erase(open_logs(), this);
  if (routers_.empty() || group.size() == 1) return;
  Tensors parts;
  for (const auto& [name, entry] : routers_) parts.push_back(entry.sums);
  const at::Tensor all = at::cat(parts);
  group.all_reduce(all).wait();
  int64_t start = 0;
  for (auto& [name, entry] : routers_) {
    entry.sums = all.narrow(0, start, entry.sums.numel());
    start += entry.sums.numel();
  }
}

void RoutingLog::update_biases(double rate) const {
  if (!std::isfinite(rate) || rate < 0)
    throw UsageError("the rate of the routers' bias updates must be 0 or more, but is {}", rate);
  for (const auto& [name, entry] : routers_) {
    if (!entry.bias.defined() || rate == 0) continue;
    const at::Tensor counts = entry.counts();
    // The mean and the counts are compared as whole numbers, so that an expert at the mean keeps its bias.
    entry.bias.add_((counts.sum() - (counts * counts.numel())).sign().to(entry.bias.scalar_type()), rate);
  }
}

}  // namespace braid
