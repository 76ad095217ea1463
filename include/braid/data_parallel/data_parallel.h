#pragma once

/// \file
/// DDP: a whole replica of the model on every rank, as with PyTorch's `DistributedDataParallel`.

#include <braid/comm/init.h>
#include <braid/data_parallel/distributed_sampler.h>
#include <braid/data_parallel/gradient_hooks.h>
#include <braid/nn/layer.h>
#include <braid/nn/script_module.h>

#include <c10/util/FunctionRef.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

namespace braid {

/// The settings of `DataParallel`. Every rank must give the same settings.
struct DataParallelOptions {
  int64_t bucket_bytes = 25 << 20;  ///< The most bytes that a bucket of several gradients holds.
  GradientHook gradient_hook;       ///< The function that reduces a bucket. The default is an all-reduce.
  bool broadcast_buffers = true;    ///< Whether rank 0's buffers replace the other ranks' when gradients are reduced.

  /// `at::kBFloat16` runs forward under autocast, and returns the outputs as float32. Parameters, gradients and their
  /// reduction keep their dtype.
  std::optional<at::ScalarType> compute_dtype;

  /// How the ranks' gradients are combined: `Mean` or `Sum`. A `gradient_hook` needs `Mean`.
  Reduce reduce = Reduce::Mean;

  /// Whether backward throws if the ranks have updated their weights differently. The check compares a few elements of
  /// each parameter: in every step on CPUs, and in every hundredth on GPUs.
  bool check_replicas = true;
};

/// Synchronises a model's buffers in place, and returns the futures of the operations that it leaves running.
using BufferHook = std::function<std::vector<Future>(const NamedTensors& buffers)>;

/// When a `BufferHook` runs.
enum class HookPosition : uint8_t {
  BeforeForward,  ///< The hook runs before the model's `forward` starts.
  AfterForward,   ///< The hook runs when the model's `forward` has returned.
};

namespace detail {
class Replica;
using Outputs = std::vector<at::Tensor*>;
}  // namespace detail

/// The part of `DataParallel` that does not depend on the model's type.
class DataParallelBase {
 public:
  /// The guard that `no_sync` returns. Its destructor restores the setting from before that call.
  class [[nodiscard]] NoSync {
   public:
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync();

   private:
    friend class DataParallelBase;
    NoSync(std::shared_ptr<detail::Replica> replica, bool enabled);

    std::shared_ptr<detail::Replica> replica_;
    bool synchronized_before_;
  };

  /// Takes over the model. The wrapper that was moved from must not be used again.
  DataParallelBase(DataParallelBase&&) = default;
  /// Releases this wrapper's model as the destructor does, and takes over the other wrapper's model.
  DataParallelBase& operator=(DataParallelBase&&) = default;
  /// Waits for the buffer hooks' futures, and leaves the model a plain one, with no hook or placement of DDP's.
  ~DataParallelBase() = default;

  /// While the result lives, and if `enabled`, backward passes and pipeline steps only accumulate on this rank. The
  /// first backward or step after that reduces the total.
  NoSync no_sync(bool enabled = true) { return {replica(), enabled}; }

  /// This rank's weight in the next mean of the gradients, in place of 1. If the rank's loss is a mean over `weight`
  /// samples or tokens, the result is the gradient of the mean over all ranks' samples or tokens. Every rank that runs
  /// that backward must call `set_weight`.
  void set_weight(double weight);

  /// Runs `hook` with every forward, in place of the broadcast and after the hooks already added. The next backward
  /// waits for the hook's futures at its end, and throws if one failed. In evaluation, forward waits for them at its
  /// end. A hook that runs before a forward which uses the buffers must therefore wait by itself.
  void add_buffer_hook(BufferHook hook, HookPosition position = HookPosition::AfterForward);

  /// Runs `loop`, in which the ranks may take different numbers of steps, and returns when all have finished it. A rank
  /// that has finished goes on receiving the others' gradients, and calls `update` after each reduction. `update` does
  /// what `loop` does after backward, such as `optimizer.step()`. The mean is over the ranks that ran backward.
  /// Validation needs no `update`.
  void join(const std::function<void()>& loop, const std::function<void()>& update = nullptr);

  /// The model's parameters, each once.
  const Parameters& parameters() const;

 protected:
  /// \private
  DataParallelBase(std::shared_ptr<torch::nn::Module> module, const Group& group, DataParallelOptions options);
  /// \private
  DataParallelBase(Layers layers, const Group& group, DataParallelOptions options);

  /// \private Calls `forward`, which returns where the tensors among the model's outputs are.
  void run(c10::function_ref<detail::Outputs()> forward);

  /// \private
  const Layers& layers() const { return layers_; }

 private:
  const std::shared_ptr<detail::Replica>& replica() const;

  Layers layers_;
  std::shared_ptr<detail::Replica> replica_;
};

namespace detail {

/// Appends the tensors in `value`, looking into tuples, pairs and ranges.
template <typename T>
void find_tensors(T& value, Outputs& found) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    found.push_back(&value);
  } else if constexpr (requires { typename std::tuple_size<T>::type; }) {
    std::apply([&found](auto&... item) { (find_tensors(item, found), ...); }, value);
  } else if constexpr (requires {
                         requires !std::is_same_v<std::decay_t<decltype(*std::begin(value))>, std::decay_t<T>>;
                       }) {
    for (auto&& item : value) find_tensors(item, found);
  }
}

template <typename T>
Outputs outputs_in(T& value) {
  Outputs found;
  find_tensors(value, found);
  return found;
}

}  // namespace detail

/// Trains replicas of a module, one on each rank of a group. Construction is collective: it refuses models that differ,
/// and gives every rank the parameters and buffers of rank 0. From then on, and as long as the wrapper lives, each
/// `backward()` leaves every parameter with the mean of the ranks' gradients. A parameter that got a gradient on no
/// rank has none. The gradient of a sparse embedding stays sparse, and only its rows are sent.
///
/// Buffer hooks and `compute_dtype` need forward to be called through the wrapper; backward throws if forward never
/// was.
template <typename M = Layers>
class DataParallel : public DataParallelBase {
 public:
  /// Wraps a module, and shares its ownership.
  [[nodiscard]] DataParallel(std::shared_ptr<M> module, const Group& group, DataParallelOptions options = {})
      : DataParallelBase(module, group, std::move(options)), module_(std::move(module)) {}
  /// Wraps the module in a holder such as `torch::nn::Sequential`, and shares its ownership.
  [[nodiscard]] DataParallel(const torch::nn::ModuleHolder<M>& module, const Group& group,
                             DataParallelOptions options = {})
      : DataParallel(module.ptr(), group, std::move(options)) {}
  /// Wraps a module without owning it, so the module must outlive the wrapper.
  [[nodiscard]] DataParallel(M& module, const Group& group, DataParallelOptions options = {})
    requires std::derived_from<M, torch::nn::Module>
      : DataParallel(std::shared_ptr<M>(std::shared_ptr<M>(), &module), group, std::move(options)) {}

  /// The module's `forward`, with the buffers synchronised.
  template <typename... Args>
  auto forward(Args&&... args) {
    const auto call = [&] { return module_->forward(std::forward<Args>(args)...); };
    if constexpr (std::is_void_v<decltype(call())>) {
      run([&] {
        call();
        return detail::Outputs();
      });
    } else {
      std::optional<decltype(call())> result;
      run([&] { return detail::outputs_in(result.emplace(call())); });
      return std::move(result).value();
    }
  }
  /// Calls `forward`.
  template <typename... Args>
  auto operator()(Args&&... args) {
    return forward(std::forward<Args>(args)...);
  }

  /// Gives access to the module's own members, as in `ddp->eval()`. `ddp->forward(x)` bypasses the wrapper.
  M* operator->() const { return module_.get(); }

 private:
  std::shared_ptr<M> module_;
};

/// DDP for layers, such as a pipeline's. A deferred layer joins when it is built. A schedule that runs them reduces
/// once a step, and the whole step counts as one forward and one backward. `join` cannot run a schedule.
template <>
class DataParallel<Layers> : public DataParallelBase {
 public:
  /// Wraps this rank's layers, such as `Pipeline::layers`. The call builds no deferred layer.
  [[nodiscard]] DataParallel(Layers layers, const Group& group, DataParallelOptions options = {})
      : DataParallelBase(std::move(layers), group, std::move(options)) {}

  /// Runs the layers in order, outside a schedule.
  Tensors forward(Tensors inputs, NamedTensors named = {}) {
    run([&] { return detail::outputs_in(inputs = braid::forward(layers(), std::move(inputs), std::move(named))); });
    return inputs;
  }
  /// Calls `forward`.
  Tensors operator()(Tensors inputs, NamedTensors named = {}) { return forward(std::move(inputs), std::move(named)); }
};

/// Lets `DataParallel ddp(layers, group)` deduce `DataParallel<Layers>`.
DataParallel(Layers, const Group&, DataParallelOptions = {}) -> DataParallel<Layers>;

/// DDP for a TorchScript module, such as the result of `torch::jit::load`.
template <>
class DataParallel<torch::jit::Module> : public DataParallelBase {
 public:
  /// Wraps the module, whose own tensors are then trained. Throws a UsageError if the module is frozen.
  [[nodiscard]] DataParallel(const torch::jit::Module& module, const Group& group, DataParallelOptions options = {})
      : DataParallel(ScriptModule(module), group, std::move(options)) {}
  /// The same for a module that is a `ScriptModule` already.
  [[nodiscard]] DataParallel(const ScriptModule& module, const Group& group, DataParallelOptions options = {});

  /// The module's `forward`, with the buffers synchronised. It is called as `torch::jit::Module::forward` is.
  c10::IValue forward(std::vector<c10::IValue> inputs, const torch::jit::Kwargs& keywords = {});
  /// Calls `forward`.
  c10::IValue operator()(std::vector<c10::IValue> inputs, const torch::jit::Kwargs& keywords = {}) {
    return forward(std::move(inputs), keywords);
  }

  /// The module as a `torch::nn::Module`, whose `parameters()` an optimiser takes.
  ScriptModuleImpl* operator->() const { return module_.get(); }

 private:
  std::shared_ptr<ScriptModuleImpl> module_;
};

/// Lets `DataParallel ddp(script, group)` deduce `DataParallel<torch::jit::Module>`.
DataParallel(torch::jit::Module, const Group&, DataParallelOptions = {}) -> DataParallel<torch::jit::Module>;
/// The same for a `ScriptModule`.
DataParallel(const ScriptModule&, const Group&, DataParallelOptions = {}) -> DataParallel<torch::jit::Module>;

}  // namespace braid
