#pragma once

#include <braid/comm/init.h>
#include <braid/data_parallel/distributed_sampler.h>
#include <braid/data_parallel/gradient_hooks.h>
#include <braid/nn/layer.h>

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

struct DataParallelOptions {
  int64_t bucket_bytes = 25 << 20;  ///< The most that a bucket of several gradients holds.
  GradientHook gradient_hook;       ///< What reduces a bucket. Without one, an all-reduce.
  bool broadcast_buffers = true;    ///< Whether rank 0's buffers replace the others' when gradients are reduced.
  /// `at::kBFloat16` runs forward under autocast, and returns its outputs as float32. Parameters, gradients and their
  /// reduction keep their dtype.
  std::optional<at::ScalarType> compute_dtype;
};

/// Synchronises a model's buffers in place, and returns the futures of what it leaves running.
using BufferHook = std::function<std::vector<Future>(const NamedTensors& buffers)>;

enum class HookPosition : uint8_t { BeforeForward, AfterForward };

namespace detail {
class Replica;
using Outputs = std::vector<at::Tensor*>;
}  // namespace detail

/// The part of `DataParallel` that does not depend on the model's type.
class DataParallelBase {
 public:
  /// See `no_sync`.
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

  DataParallelBase(DataParallelBase&&) = default;
  DataParallelBase& operator=(DataParallelBase&&) = default;
  /// Waits for the buffer hooks' futures, and leaves the model a plain one.
  ~DataParallelBase() = default;

  /// While the result lives, and if `enabled`, backward passes and pipeline steps only accumulate on this rank. The
  /// first one after it reduces the total.
  NoSync no_sync(bool enabled = true) { return {replica_, enabled}; }

  /// This rank's weight in the next mean of the gradients, in place of 1. If its loss is a mean over `weight` samples
  /// or tokens, the result is the gradient of the mean over all ranks'. Every rank that runs that backward must call
  /// it.
  void set_weight(double weight);

  /// Runs `hook` with every forward, in place of the broadcast and after the hooks already added. Its futures are
  /// waited for at the end of the next backward, which throws if one failed; in evaluation, at the end of forward.
  /// So a hook before a forward that uses the buffers must wait by itself.
  void add_buffer_hook(BufferHook hook, HookPosition position = HookPosition::AfterForward);

  /// Runs `loop`, in which the ranks may take different numbers of steps, and returns when all have finished it. A rank
  /// that has finished goes on receiving the others' gradients, and calls `update` after each: what `loop` does after
  /// backward, such as `optimizer.step()`. The mean is over the ranks that ran backward. Validation needs no `update`.
  void join(const std::function<void()>& loop, const std::function<void()>& update = nullptr);

  /// The model's parameters, each once.
  const Parameters& parameters() const;

 protected:
  DataParallelBase(std::shared_ptr<torch::nn::Module> module, const Group& group, DataParallelOptions options);
  DataParallelBase(const Layers& layers, const Group& group, DataParallelOptions options);

  /// Calls `forward`, which returns where the tensors among the model's outputs are.
  void run(c10::function_ref<detail::Outputs()> forward);

 private:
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
/// rank has none.
///
/// Buffer hooks and `compute_dtype` need forward to be called through the wrapper; backward throws if it never was.
template <typename M = Layers>
class DataParallel : public DataParallelBase {
 public:
  [[nodiscard]] DataParallel(std::shared_ptr<M> module, const Group& group, DataParallelOptions options = {})
      : DataParallelBase(module, group, std::move(options)), module_(std::move(module)) {}
  [[nodiscard]] DataParallel(const torch::nn::ModuleHolder<M>& module, const Group& group,
                             DataParallelOptions options = {})
      : DataParallel(module.ptr(), group, std::move(options)) {}
  /// The module must outlive the wrapper.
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
  template <typename... Args>
  auto operator()(Args&&... args) {
    return forward(std::forward<Args>(args)...);
  }

  M* operator->() const { return module_.get(); }

 private:
  std::shared_ptr<M> module_;
};

/// The same for layers, such as a pipeline's. A schedule that runs them reduces once a step, and the whole step counts
/// as one forward and one backward. `join` cannot run a schedule.
template <>
class DataParallel<Layers> : public DataParallelBase {
 public:
  [[nodiscard]] DataParallel(Layers layers, const Group& group, DataParallelOptions options = {})
      : DataParallelBase(layers, group, std::move(options)), layers_(std::move(layers)) {}

  /// Runs the layers in order, outside a schedule.
  Tensors forward(Tensors inputs, NamedTensors named = {}) {
    run([&] { return detail::outputs_in(inputs = braid::forward(layers_, std::move(inputs), named)); });
    return inputs;
  }
  Tensors operator()(Tensors inputs, NamedTensors named = {}) { return forward(std::move(inputs), std::move(named)); }

 private:
  Layers layers_;
};

DataParallel(Layers, const Group&, DataParallelOptions = {}) -> DataParallel<Layers>;

}  // namespace braid
