#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <functional>
#include <utility>
#include <vector>

namespace braid {
namespace detail {

/// A module around whose `forward` a transformation can put code of its own.
class Hookable {
 public:
  using Forward = std::function<at::Tensor(const at::Tensor& input)>;
  using Hook = std::function<at::Tensor(const Forward& inner, const at::Tensor& input)>;

  virtual ~Hookable() = default;

  /// It goes around those that were added before.
  void add_hook(Hook hook) { hooks_.push_back(std::move(hook)); }
  bool has_hooks() const { return !hooks_.empty(); }

  /// The member in which `forward` finds its bias, if there is one.
  virtual at::Tensor* bias_member() = 0;

 protected:
  at::Tensor through_hooks(Forward forward, const at::Tensor& input) const {
    for (const Hook& hook : hooks_) forward = std::bind_front(std::cref(hook), std::move(forward));
    return forward(input);
  }

 private:
  std::vector<Hook> hooks_;
};

}  // namespace detail

/// The module `M`, whose `forward` maps a tensor to a tensor, with the hooks that LibTorch's C++ modules lack.
template <typename M>
class HookedImpl : public M, public detail::Hookable {
 public:
  using M::M;

  at::Tensor forward(const at::Tensor& input) {
    return through_hooks([this](const at::Tensor& x) { return M::forward(x); }, input);
  }

  at::Tensor* bias_member() override {
    if constexpr (requires(M& module) {
                    { module.bias } -> std::same_as<at::Tensor&>;
                  })
      return &this->bias;
    return nullptr;
  }
};

/// In place of a holder such as `torch::nn::Linear`, lets a plan of tensor parallelism communicate around the module.
template <typename Holder>
using Hooked = torch::nn::ModuleHolder<HookedImpl<typename Holder::ContainedType>>;

}  // namespace braid
