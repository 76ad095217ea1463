#include "data_parallel/gradient_watch.h"

#include <braid/error.h>

#include <algorithm>

namespace braid::detail {
namespace {

struct WatchHook : torch::autograd::FunctionPostHook {
  explicit WatchHook(std::function<void()> on_gradient) : on_gradient(std::move(on_gradient)) {}
  Tensors operator()(const Tensors& results, const Tensors& /*gradients*/) override {
    on_gradient();
    return results;
  }

  std::function<void()> on_gradient;
};

}  // namespace

GradientWatch::GradientWatch(const Parameter& parameter, std::function<void()> on_gradient) : parameter_(parameter) {
  // Only a tensor that requires a gradient gives out its accumulator. It keeps that one for as long as we hold it.
  const at::Tensor& tensor = parameter.tensor();
  const bool trainable = tensor.requires_grad();
  accumulator_ = torch::autograd::impl::grad_accumulator(tensor.set_requires_grad(true));
  tensor.set_requires_grad(trainable);

  const auto is_watch = [](const auto& hook) { return dynamic_cast<const WatchHook*>(hook.get()) != nullptr; };
  if (std::ranges::any_of(accumulator_->post_hooks(), is_watch) || !parameter.local().is_same(tensor)) {
    throw UsageError("parameter '{}' is data parallel already; wrap or shard a model once", parameter.name());
  }
  key_ = accumulator_->add_post_hook(std::make_unique<WatchHook>(std::move(on_gradient)));
}

GradientWatch::~GradientWatch() { accumulator_->del_post_hook(key_); }

void GradientWatch::check() const {
  if (torch::autograd::impl::try_get_grad_accumulator(parameter_.tensor()) == accumulator_) return;
  throw UsageError("parameter '{}' changed its dtype or device under DataParallel; call to() before wrapping",
                   parameter_.name());
}

}  // namespace braid::detail
