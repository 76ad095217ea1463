// The optimiser's operators, `adamw` and `sum_of_squares`. Neither has a gradient.

#include <braid/error.h>
#include <braid/ops/adamw.h>

#include "ops/dispatch.h"
#include "ops/kernels.h"
#include "ops/plain.h"
#include "torch_internals/tensor.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include <cmath>

namespace braid::ops {
namespace detail {
namespace {

/// Collects items into one list for each device's kernels, in the order in which the devices first come.
template <typename Item>
class ByDevice {
 public:
  struct List {
    const Kernels* kernels;
    at::Device device;
    std::vector<Item> items = {};
  };

  void add(const Kernels* kernels, at::Device device, const Item& item) {
    const auto found = std::ranges::find(lists_, device, &List::device);
    (found == lists_.end() ? lists_.emplace_back(List{kernels, device}) : *found).items.push_back(item);
  }

  const std::vector<List>& lists() const { return lists_; }

 private:
  std::vector<List> lists_;
};

void check_update(const AdamWUpdate& update) {
  if (update.step.step < 1) throw UsageError("adamw counts steps from 1, but got step {}", update.step.step);
  expect_shape("adamw's gradient", update.grad, update.param.sizes());
  expect_shape("adamw's first moment", update.exp_avg, update.param.sizes());
  expect_shape("adamw's second moment", update.exp_avg_sq, update.param.sizes());
}

void adamw_op(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
              double lr, double beta1, double beta2, double eps, double weight_decay, int64_t count,
              double grad_scale) {
  const AdamWUpdate update{param, grad, exp_avg, exp_avg_sq, {lr, beta1, beta2, eps, weight_decay, count, grad_scale}};
  ops::adamw({&update, 1});
}

at::Tensor sum_of_squares_op(const at::Tensor& tensor) { return ops::sum_of_squares(tensor, tensor.device()); }

TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def(
      "adamw(Tensor(a!) param, Tensor grad, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, float lr, float beta1, "
      "float beta2, float eps, float weight_decay, int step, float grad_scale) -> ()",
      adamw_op);
  library.def("sum_of_squares(Tensor tensor) -> Tensor", sum_of_squares_op);
}

}  // namespace

AdamWFactors adamw_factors(const AdamWStep& step) {
  return {.grad_scale = static_cast<float>(step.grad_scale),
          .one_minus_beta1 = static_cast<float>(1 - step.beta1),
          .beta2 = static_cast<float>(step.beta2),
          .one_minus_beta2 = static_cast<float>(1 - step.beta2),
          .deviation_scale = static_cast<float>(1 / std::sqrt(1 - std::pow(step.beta2, step.step))),
          .eps = static_cast<float>(step.eps),
          .decay = static_cast<float>(1 - step.lr * step.weight_decay),
          .step_size = static_cast<float>(step.lr / (1 - std::pow(step.beta1, step.step)))};
}

}  // namespace detail

void adamw(const at::Tensor& param, const at::Tensor& grad, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
           const AdamWStep& step) {
  detail::dispatch<detail::adamw_op>("braid::adamw", param, grad, exp_avg, exp_avg_sq, step.lr, step.beta1, step.beta2,
                                     step.eps, step.weight_decay, step.step, step.grad_scale);
}

void adamw(std::span<const AdamWUpdate> updates) {
  std::ranges::for_each(updates, detail::check_update);
  const at::NoGradGuard no_grad;
  detail::ByDevice<AdamWUpdate> fused;
  for (const AdamWUpdate& update : updates) {
    const auto& [param, grad, exp_avg, exp_avg_sq, step] = update;
    const bool in_place = param.scalar_type() == at::kFloat && param.is_contiguous() && exp_avg.is_contiguous() &&
                          exp_avg_sq.is_contiguous() && grad.device() == param.device();
    const detail::Kernels* kernels = detail::kernels_for({param, exp_avg, exp_avg_sq});
    if (!in_place || kernels == nullptr || kernels != detail::kernels_for(grad)) {
      detail::plain::adamw(param, grad, exp_avg, exp_avg_sq, step);
      continue;
    }
    fused.add(kernels, param.device(), update);
    // No fused kernel does so, LibTorch's included. Autograd and FSDP see from the version that a weight has changed.
    for (const at::Tensor& written : {param, exp_avg, exp_avg_sq}) braid::detail::bump_version(written);
  }
  for (const auto& list : fused.lists()) list.kernels->adamw(list.items);
}

at::Tensor sum_of_squares(const at::Tensor& tensor) {
  return detail::dispatch<detail::sum_of_squares_op>("braid::sum_of_squares", tensor);
}

at::Tensor sum_of_squares(at::TensorList tensors, at::Device device) {
  const at::NoGradGuard no_grad;
  at::Tensor total;
  const auto add = [&](const at::Tensor& term) { total = total.defined() ? total + term.to(device) : term.to(device); };
  detail::ByDevice<at::Tensor> fused;
  for (const at::Tensor& tensor : tensors) {
    if (const detail::Kernels* kernels = detail::kernels_for(tensor)) {
      fused.add(kernels, tensor.device(), tensor);
    } else {
      add(detail::widen(tensor).square().sum(at::kDouble));
    }
  }
  for (const auto& list : fused.lists()) add(list.kernels->sum_of_squares(list.items));
  return total.defined() ? total : at::zeros({}, at::dtype(at::kDouble).device(device));
}

}  // namespace braid::ops
