#include "pipeline/batch_means.h"

#include <braid/ops/ops.h>

#include "torch_internals/mode_key.h"
#include "torch_internals/tensor.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <span>

namespace braid::detail {
namespace {

/// These operators begin with the same arguments.
constexpr std::array kLossOperators = {"cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d"};
constexpr size_t kTargets = 1;
constexpr size_t kClassWeights = 2;
constexpr size_t kReduction = 3;
constexpr size_t kIgnored = 4;

template <c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* Kernel>
torch::Library intercept_loss_operators() {
  torch::Library losses = mode_library("aten");
  for (const char* name : kLossOperators) losses.impl(name, torch::CppFunction::makeFromBoxedFunction<Kernel>());
  return losses;
}

Tensors tensors_of(const Batch& batch) {
  Tensors all = batch.targets;
  for (const auto& [name, tensor] : batch.named) all.push_back(tensor);
  all.insert(all.end(), batch.inputs.begin(), batch.inputs.end());
  return all;
}

/// What a mean over `targets` divides by, as a double on their device.
at::Tensor weight_of(const at::Tensor& targets, const at::Tensor& class_weights, int64_t ignored) {
  const at::Tensor counted = targets != ignored;
  if (!class_weights.defined()) return counted.sum(at::kDouble);
  return (class_weights.take(targets.masked_fill(~counted, 0).to(at::kLong)) * counted).sum(at::kDouble);
}

at::Tensor sorted_classes(const at::Tensor& targets, int64_t ignored) {
  return std::get<0>(targets.masked_select(targets != ignored).sort());
}

bool are_equal(const Tensors& totals) {
  const at::Tensor all = at::stack(totals);
  return all.allclose(all[0], /*rtol=*/1e-9, /*atol=*/0);
}

[[noreturn]] void refuse_mean(std::string_view finding) {
  throw UsageError(
      "{}, so the microbatches' losses may not add up to the batch's. For a mean over the valid targets, give "
      "cross_entropy fixed class weights and labels from the batch, such as Batch::targets, or return the sum with "
      "StepOptions::loss = Sum and loss_scale = 1 / the batch's count. For a mean over the samples, set "
      "StepOptions::loss = SampleMean",
      finding);
}

}  // namespace

at::Tensor BatchMeans::Source::in(const Batch& microbatch) const {
  const at::Tensor targets = tensors_of(microbatch).at(index);
  return shifted ? targets.slice(-1, 1) : targets;
}

bool BatchMeans::Basis::gives_same_total(const Basis& other) const {
  return source && source == other.source && ignored == other.ignored && class_weights.is_same(other.class_weights) &&
         weights_version == other.weights_version;
}

void BatchMeans::run(int caller, int microbatch, double share, c10::function_ref<void()> function) {
  if (microbatches_.size() == 1) return function();
  static const auto at_first_use = intercept_loss_operators<&intercept>();
  shares_[microbatch] = share;
  ran_loss_function_ |= caller == kLossFunction;
  NextMean& next = forward_modes().next_mean;
  const auto stop =
      c10::make_scope_exit([&, outer = std::exchange(next, {this, microbatch, caller})] { next = outer; });
  const WithDispatchKey intercepting(kModeKey);
  function();
}

void BatchMeans::intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  // The tracer records the call as it is, with this key still on, so the call comes here again when it is replayed.
  if (tracing()) return op.redispatchBoxed(keys.remove(kModeKey), stack);
  const WithoutDispatchKey only_the_outermost(kModeKey);
  NextMean& next = forward_modes().next_mean;
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  const at::Tensor targets = arguments[kTargets].toTensor();
  // Floating targets are probabilities, whose mean is over the samples.
  if (next.means == nullptr || arguments[kReduction].toInt() != at::Reduction::Mean || targets.is_floating_point()) {
    return op.callBoxed(stack);
  }
  const at::Tensor class_weights = arguments[kClassWeights].toOptional<at::Tensor>().value_or(at::Tensor());
  const int64_t ignored = arguments[kIgnored].toInt();
  arguments[kReduction] = static_cast<int64_t>(at::Reduction::None);
  op.callBoxed(stack);
  const at::Tensor losses = stack->back().toTensor();
  const at::Tensor divisor = next.means->divisor(next, targets, class_weights, ignored);
  stack->back() = (losses.sum(at::kDouble) / divisor).to(losses.scalar_type());
  ++next.call;
}

at::Tensor BatchMeans::divisor(const NextMean& mean, const at::Tensor& targets, const at::Tensor& class_weights,
                               int64_t ignored) {
  const at::NoGradGuard no_grad;
  const double share = shares_.at(mean.microbatch);
  const std::optional<Source> source = source_of(microbatches_[mean.microbatch], targets, ignored);
  const Basis basis{source, ignored, class_weights, class_weights.defined() ? version_of(class_weights) : 0};
  auto& [totals, first, may_differ] =
      totals_.try_emplace({mean.caller, mean.call}, Totals{.first = basis}).first->second;
  may_differ |= !basis.gives_same_total(first);
  if (!source) return totals.emplace_back(weight_of(targets, class_weights, ignored) / share) * share;

  at::Tensor& whole = whole_[*source];
  if (!whole.defined()) {
    Tensors parts;
    for (const Batch& microbatch : microbatches_) parts.push_back(source->in(microbatch).flatten());
    whole = at::cat(parts).to(targets.options());
  }
  return totals.emplace_back(weight_of(whole, class_weights, ignored)) * share;
}

std::optional<BatchMeans::Source> BatchMeans::source_of(const Batch& microbatch, const at::Tensor& targets,
                                                        int64_t ignored) {
  const Tensors own = tensors_of(microbatch);
  std::vector<Source> candidates;
  for (size_t index = 0; index < own.size(); ++index) {
    if (own[index].defined()) candidates.push_back({index, /*shifted=*/false});
    if (own[index].defined() && own[index].dim() > 1) candidates.push_back({index, /*shifted=*/true});
  }
  const auto is_as_long = [&](const Source& source) { return source.in(microbatch).numel() == targets.numel(); };
  for (const Source& source : candidates) {
    const at::Tensor view = source.in(microbatch);
    if (is_as_long(source) && view.is_alias_of(targets) && view.storage_offset() == targets.storage_offset())
      return source;
  }
  // The caller may have made a copy: in another order or dtype, or without the ignored targets.
  std::ranges::stable_partition(candidates, is_as_long);
  const at::Tensor classes = sorted_classes(targets, ignored);
  for (const Source& source : candidates) {
    const at::Tensor view = source.in(microbatch);
    if (view.is_floating_point() && !is_as_long(source)) continue;
    if (sorted_classes(view.to(targets.options()), ignored).equal(classes)) return source;
  }
  return std::nullopt;
}

void BatchMeans::check() const {
  if (ran_loss_function_ && !totals_.contains({kLossFunction, 0})) check_loss_without_a_mean();
  for (const auto& [call, totals] : totals_) {
    if (!totals.may_differ || are_equal(totals.values)) continue;
    refuse_mean(fmt::format("a cross-entropy in {} has targets or class weights that are not the batch's",
                            call.first == kLossFunction ? "the loss function" : fmt::format("stage {}", call.first)));
  }
}

// A function that sums over the valid targets may divide by their number or by that of the samples.
void BatchMeans::check_loss_without_a_mean() const {
  for (size_t index = 0; index < microbatches_.front().targets.size(); ++index) {
    Tensors totals;
    Tensors ignores;
    for (const auto& [microbatch, share] : shares_) {
      const Tensors& targets = microbatches_[microbatch].targets;
      if (index >= targets.size() || !targets[index].defined() ||
          !at::isIntegralType(targets[index].scalar_type(), /*includeBool=*/false))
        continue;
      const at::Tensor labels = targets[index].to(at::kLong);
      totals.push_back(weight_of(labels, {}, ops::kIgnoreIndex) / share);
      ignores.push_back(labels.eq(ops::kIgnoreIndex).any());
    }
    if (totals.empty() || !at::stack(ignores).any().item<bool>() || are_equal(totals)) continue;
    refuse_mean(
        fmt::format("the microbatches have different numbers of labels of {} in target {}, and the loss function takes "
                    "its own mean",
                    ops::kIgnoreIndex, index));
  }
}

}  // namespace braid::detail
