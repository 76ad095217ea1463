#include <braid/pipeline/batch_means.h>

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <array>
#include <span>

namespace braid::detail {
namespace {

/// A mode key that lies above autograd and autocast, and for which LibTorch registers nothing.
constexpr c10::DispatchKey kMeansKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// These operators begin with the same arguments.
constexpr std::array kLossOperators = {"cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d"};
enum LossArgument : uint8_t { kScores, kTargets, kClassWeights, kReduction, kIgnored };

thread_local BatchMeans* running_means = nullptr;

template <c10::BoxedKernel::BoxedKernelFunction* Kernel>
std::array<torch::Library, 2> intercept_loss_operators() {
  torch::Library others(torch::Library::IMPL, "_", kMeansKey, __FILE__, __LINE__);
  others.fallback(torch::CppFunction::makeFallthrough());
  torch::Library losses(torch::Library::IMPL, "aten", kMeansKey, __FILE__, __LINE__);
  for (const char* name : kLossOperators) losses.impl(name, torch::CppFunction::makeFromBoxedFunction<Kernel>());
  return {std::move(others), std::move(losses)};
}

/// What a mean over `targets` divides by, as a double on their device.
at::Tensor weight_of(const at::Tensor& targets, const at::Tensor& class_weights, int64_t ignored) {
  const at::Tensor counted = targets != ignored;
  if (!class_weights.defined()) return counted.sum(at::kDouble);
  return (class_weights.take(targets.masked_fill(~counted, 0).to(at::kLong)) * counted).sum(at::kDouble);
}

at::Tensor sorted_classes(const at::Tensor& targets) { return std::get<0>(targets.flatten().sort()); }

}  // namespace

at::Tensor BatchMeans::Source::in(const Batch& microbatch) const {
  const at::Tensor& targets = microbatch.targets.at(index);
  return shifted ? targets.slice(-1, 1) : targets;
}

at::Tensor BatchMeans::run(int microbatch, double share, c10::function_ref<at::Tensor()> loss) {
  if (microbatches_.size() == 1) return loss();
  static const auto at_first_use = intercept_loss_operators<&intercept>();
  microbatch_ = microbatch;
  share_ = share;
  calls_ = 0;
  const auto stop = c10::make_scope_exit([outer = std::exchange(running_means, this)] { running_means = outer; });
  const c10::impl::IncludeDispatchKeyGuard intercepting(kMeansKey);
  return loss();
}

void BatchMeans::intercept(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard only_the_outermost(kMeansKey);
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  const at::Tensor targets = arguments[kTargets].toTensor();
  at::Tensor by;
  // Floating targets are probabilities, whose mean is over the samples.
  if (running_means != nullptr && arguments[kReduction].toInt() == at::Reduction::Mean &&
      !targets.is_floating_point()) {
    const at::Tensor class_weights = arguments[kClassWeights].toOptional<at::Tensor>().value_or(at::Tensor());
    by = running_means->divisor(targets, class_weights, arguments[kIgnored].toInt());
  }
  if (!by.defined()) return op.callBoxed(stack);

  arguments[kReduction] = static_cast<int64_t>(at::Reduction::None);
  op.callBoxed(stack);
  const at::Tensor losses = stack->back().toTensor();
  stack->back() = (losses.sum(at::kDouble) / by).to(losses.scalar_type());
}

at::Tensor BatchMeans::divisor(const at::Tensor& targets, const at::Tensor& class_weights, int64_t ignored) {
  const at::NoGradGuard no_grad;
  const int call = calls_++;
  const std::optional<Source> source = source_of(targets);
  if (!source) {
    if (!class_weights.defined() && !targets.eq(ignored).any().item<bool>()) return {};
    throw UsageError(
        "the loss function takes a mean cross-entropy that ignores or weighs some targets, and those targets are not "
        "among Batch::targets, so the mean over the whole batch is unknown; pass them there, or return the sum and "
        "set StepOptions::loss to Sum and loss_scale to 1 / the batch's count");
  }
  at::Tensor& total = totals_[{call, *source}];
  if (!total.defined()) {
    Tensors all;
    for (const Batch& microbatch : microbatches_) all.push_back(source->in(microbatch).flatten());
    total = weight_of(at::cat(all).to(targets.options()), class_weights, ignored);
  }
  return total * share_;
}

std::optional<BatchMeans::Source> BatchMeans::source_of(const at::Tensor& targets) const {
  const Batch& own = microbatches_[microbatch_];
  std::vector<Source> of_equal_size;
  for (size_t index = 0; index < own.targets.size(); ++index) {
    for (const Source source : {Source{index, false}, Source{index, true}}) {
      if (!own.targets[index].defined() || (source.shifted && own.targets[index].dim() < 2)) continue;
      const at::Tensor candidate = source.in(own);
      if (candidate.numel() != targets.numel()) continue;
      if (candidate.is_alias_of(targets) && candidate.storage_offset() == targets.storage_offset()) return source;
      of_equal_size.push_back(source);
    }
  }
  // The loss function may have made a copy, in another order or dtype.
  for (const Source source : of_equal_size) {
    if (sorted_classes(source.in(own).to(targets.options())).equal(sorted_classes(targets))) return source;
  }
  return std::nullopt;
}

}  // namespace braid::detail
