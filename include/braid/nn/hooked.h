#pragma once

/// \file
/// Forward hooks for LibTorch's C++ modules.

#include <braid/comm/types.h>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <functional>
#include <utility>
#include <vector>

namespace braid {

/// A module with the forward hooks that LibTorch's C++ modules lack. A style of tensor parallelism communicates in such
/// a hook.
class Hookable {
 public:
  /// The module's `forward`, inside the hooks that were added earlier.
  using Forward = std::function<Tensors(Tensors inputs)>;

  /// A hook runs in place of the module's `forward`. It gets the arguments of the call, and calls `inner` to run the
  /// module.
  using Hook = std::function<Tensors(const Forward& inner, Tensors inputs)>;

  virtual ~Hookable() = default;

  /// Adds a hook, which goes around the hooks that were added before it.
  void add_hook(Hook hook) { hooks_.push_back(std::move(hook)); }
  /// Whether `add_hook` has been called. A module without hooks may take a faster path.
  bool has_hooks() const { return !hooks_.empty(); }

  /// The member in which `forward` finds its bias, or null. `Rowwise` takes the bias out until the products are summed.
  virtual at::Tensor* bias_member() { return nullptr; }

 protected:
  /// Calls `forward` inside all of the hooks. `ContextParallel` and the tracer keep `forward` to call it later, so it
  /// must not capture a local variable by reference.
  Tensors through_hooks(Forward forward, Tensors inputs) const {
    for (const Hook& hook : hooks_) forward = std::bind_front(std::cref(hook), std::move(forward));
    return forward(std::move(inputs));
  }

 private:
  std::vector<Hook> hooks_;
};

namespace detail {

template <size_t>
using TensorArgument = const at::Tensor&;

/// The fewest tensors, from one to four, with which the `forward` of `M` can be called.
template <typename M, typename... Taken>
constexpr size_t tensors_taken() {
  constexpr size_t kMost = 4;
  if constexpr (sizeof...(Taken) == kMost || requires(M& module, Taken... taken) { module.forward(taken...); }) {
    return sizeof...(Taken);
  } else {
    return tensors_taken<M, Taken..., const at::Tensor&>();
  }
}

}  // namespace detail

/// The module `M` with hooks. The `forward` of `M` takes from one to four tensors, and returns one.
template <typename M, typename = std::make_index_sequence<detail::tensors_taken<M, const at::Tensor&>()>>
class HookedImpl;

/// The definition of `HookedImpl`, in which `Index` counts the tensors that `forward` takes.
template <typename M, size_t... Index>
class HookedImpl<M, std::index_sequence<Index...>> : public M, public Hookable {
 public:
  using M::M;

  // Not a template, since `torch::nn::Sequential` takes its address.
  /// Calls the `forward` of `M` inside the hooks.
  at::Tensor forward(detail::TensorArgument<Index>... inputs) {
    if (!has_hooks()) return M::forward(inputs...);
    return through_hooks([this](const Tensors& x) { return Tensors{M::forward(x.at(Index)...)}; }, {inputs...}).at(0);
  }

  at::Tensor* bias_member() override {
    if constexpr (requires(M& module) {
                    { module.bias } -> std::same_as<at::Tensor&>;
                  })
      return &this->bias;
    return nullptr;
  }
};

/// A holder such as `torch::nn::Linear`, with hooks: `Hooked<torch::nn::Linear>` is constructed and called as it is.
template <typename Holder>
using Hooked = torch::nn::ModuleHolder<HookedImpl<typename Holder::ContainedType>>;

}  // namespace braid
