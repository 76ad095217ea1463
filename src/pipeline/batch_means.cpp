#include "pipeline/batch_means.h"

#include <braid/ops/ops.h>

#include "torch_internals/dispatch_modes.h"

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

thread_local BatchMeans* running_means = nullptr;

template <c10::BoxedKernel::BoxedKernelFunction* Kernel>
std::array<torch::Library, 2> intercept_loss_operators() {
  torch::Library others(torch::Library::IMPL, "_", kBatchMeansKey, __FILE__, __LINE__);
  others.fallback(torch::CppFunction::makeFallthrough());
  torch::Library losses(torch::Library::IMPL, "aten", kBatchMeansKey, __FILE__, __LINE__);
  for (const char* name : kLossOperators) losses.impl(name, torch::CppFunction::makeFromBoxedFunction<Kernel>());
  return {std::move(others), std::move(losses)};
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
      "cross_entropy the labels of Batch::targets and fixed class weights, or return the sum with StepOptions::loss "
      "= Sum and loss_scale = 1 / the batch's count. For a mean over the samples, set StepOptions::loss = SampleMean",
      finding);
}

}  // namespace

at::Tensor BatchMeans::Source::in(const Batch& microbatch) const {
  const at::Tensor& targets = microbatch.targets.at(index);
  return shifted ? targets.slice(-1, 1) : targets;
}

at::Tensor BatchMeans::run(int microbatch, double share, c10::function_ref<at::Tensor()> loss) {
  if (microbatches_.size() == 1) return loss();
  static const auto at_first_use = intercept_loss_operators<&intercept>();
  microbatch_ = microbatch;
  shares_[microbatch] = share;
  calls_ = 0;
  const auto stop = c10::make_scope_exit([outer = std::exchange(running_means, this)] { running_means = outer; });
  const WithDispatchKey intercepting(kBatchMeansKey);
  return loss();
}

void BatchMeans::intercept(const c10::OperatorHandle& op, c10::Stack* stack) {
  const WithoutDispatchKey only_the_outermost(kBatchMeansKey);
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  const at::Tensor targets = arguments[kTargets].toTensor();
  // Floating targets are probabilities, whose mean is over the samples.
  if (running_means == nullptr || arguments[kReduction].toInt() != at::Reduction::Mean || targets.is_floating_point()) {
    return op.callBoxed(stack);
  }
  const at::Tensor class_weights = arguments[kClassWeights].toOptional<at::Tensor>().value_or(at::Tensor());
  const int64_t ignored = arguments[kIgnored].toInt();
  arguments[kReduction] = static_cast<int64_t>(at::Reduction::None);
  op.callBoxed(stack);
  const at::Tensor losses = stack->back().toTensor();
  stack->back() =
      (losses.sum(at::kDouble) / running_means->divisor(targets, class_weights, ignored)).to(losses.scalar_type());
}

at::Tensor BatchMeans::divisor(const at::Tensor& targets, const at::Tensor& class_weights, int64_t ignored) {
  const at::NoGradGuard no_grad;
  const double share = shares_.at(microbatch_);
  Tensors& totals = totals_[calls_++];
  const std::optional<Source> source = source_of(targets, ignored);
  if (!source) return totals.emplace_back(weight_of(targets, class_weights, ignored) / share) * share;

  at::Tensor& whole = whole_[*source];
  if (!whole.defined()) {
    Tensors parts;
    for (const Batch& microbatch : microbatches_) parts.push_back(source->in(microbatch).flatten());
    whole = at::cat(parts).to(targets.options());
  }
  return totals.emplace_back(weight_of(whole, class_weights, ignored)) * share;
}

std::optional<BatchMeans::Source> BatchMeans::source_of(const at::Tensor& targets, int64_t ignored) const {
  const Batch& own = microbatches_[microbatch_];
  std::vector<Source> candidates;
  for (size_t index = 0; index < own.targets.size(); ++index) {
    if (own.targets[index].defined()) candidates.push_back({index, /*shifted=*/false});
    if (own.targets[index].defined() && own.targets[index].dim() > 1) candidates.push_back({index, /*shifted=*/true});
  }
  const auto is_as_long = [&](const Source& source) { return source.in(own).numel() == targets.numel(); };
  for (const Source& source : candidates) {
    const at::Tensor view = source.in(own);
    if (is_as_long(source) && view.is_alias_of(targets) && view.storage_offset() == targets.storage_offset())
      return source;
  }
  // The loss function may have made a copy: in another order or dtype, or without the ignored targets.
  std::ranges::stable_partition(candidates, is_as_long);
  const at::Tensor classes = sorted_classes(targets, ignored);
  for (const Source& source : candidates) {
    const at::Tensor view = source.in(own);
    if (view.is_floating_point() && !is_as_long(source)) continue;
    if (sorted_classes(view.to(targets.options()), ignored).equal(classes)) return source;
  }
  return std::nullopt;
}

void BatchMeans::check() const {
  if (totals_.empty() && !shares_.empty()) check_loss_without_a_mean();
  for (const auto& [call, totals] : totals_) {
    if (!are_equal(totals))
      refuse_mean("the loss function's cross-entropy has targets or class weights of its own making");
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
