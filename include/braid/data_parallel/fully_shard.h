#pragma once

/// \file
/// FSDP and HSDP: parameters, gradients and optimiser state sharded over ranks, as with PyTorch's `fully_shard`.

#include <braid/comm/group.h>
#include <braid/nn/layer.h>
#include <braid/nn/precision.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

namespace braid {

namespace detail {
class ShardedLayer;
}  // namespace detail

/// The two axes of data parallelism. Sharding over one group is FSDP, and replicating those shards too is HSDP.
struct DataAxes {
  /// FSDP over the ranks of `shard`.
  DataAxes(Group shard) : shard(std::move(shard)) {}  // NOLINT(google-explicit-constructor)
  /// HSDP: FSDP over `shard`, with the shards replicated over `replicate`.
  DataAxes(Group replicate, Group shard) : replicate(std::move(replicate)), shard(std::move(shard)) {}

  Group replicate;  ///< The ranks that hold the same shard, and all-reduce its gradient.
  Group shard;      ///< The ranks that together hold one copy of each parameter.
};

/// Where a microbatch's gradient is added to the gradients of the microbatches before it.
enum class Accumulation : uint8_t {
  Reduced,    ///< After the reduce-scatter and the all-reduce, which takes the least memory.
  Sharded,    ///< After the reduce-scatter, without an all-reduce.
  Unsharded,  ///< On the rank that computed the gradient, which takes the least traffic.
};

/// The settings of `fully_shard`.
struct ShardOptions {
  /// Whether a unit frees its gathered parameters after forward, and gathers them again for backward. By default a unit
  /// does so, except in a `Pipeline`, where a stage stays gathered from the schedule's UNSHARD to its RESHARD.
  std::optional<bool> reshard_after_forward;

  /// The default is `Reduced`, and `Unsharded` in a `Pipeline`. The last microbatch of a pipeline's step always
  /// completes the reduction.
  std::optional<Accumulation> accumulation;

  /// Whether FSDP gathers the next unit, and reduces the previous one, while a unit computes. That takes the memory of
  /// two more units. The next unit is the neighbour in the list that `fully_shard` was given. Overlap is on by default,
  /// except over shared memory, where the same cores would compute and copy.
  std::optional<bool> overlap;

  /// `Precision::compute_dtype` for these layers. FSDP gathers the parameters in this dtype. The shards keep the
  /// module's dtype, and gradients are accumulated and reduced in float32 or wider.
  std::optional<at::ScalarType> compute_dtype;

  /// How the ranks' gradients are combined over both axes: `Mean` or `Sum`.
  Reduce reduce = Reduce::Mean;

  /// `Precision::exact_terms` for these layers. Exact sums need `Reduce::Sum`.
  int64_t exact_terms = 0;
};

/// The layers of which `fully_shard` has made units. The layers stay sharded without this handle. Every rank makes the
/// same calls, and each call builds the deferred layers.
class FullyShardedLayers {
 public:
  /// The parameters of the units and of the units nested in them. An optimiser takes their `local_tensors`.
  Parameters parameters() const;

  /// The unit, at any depth, of the layer called `name`.
  FullyShardedLayers operator[](std::string_view name) const;

  /// While `sync` is false, backward keeps the unsharded gradient, and the first backward after that reduces it. With
  /// `recurse`, each of these setters applies to nested units too.
  void set_requires_gradient_sync(bool sync, bool recurse = true) const;

  /// While `all_reduce` is false, backward keeps the reduce-scattered gradient, and the first backward after that
  /// all-reduces it.
  void set_requires_all_reduce(bool all_reduce, bool recurse = true) const;

  /// Does the work of `set_requires_gradient_sync` and `set_requires_all_reduce` in one call.
  void set_accumulation(Accumulation accumulation, bool recurse = true) const;

  /// Changes `ShardOptions::reshard_after_forward` for the forward passes that follow.
  void set_reshard_after_forward(bool reshard, bool recurse = true) const;

  /// Copies of the whole parameters and of this rank's buffers, by name. The call is collective.
  NamedTensors full_state() const;

 private:
  friend FullyShardedLayers fully_shard(const Layers& layers, const DataAxes& axes, const ShardOptions& options);
  using Sharded = std::vector<std::shared_ptr<detail::ShardedLayer>>;

  explicit FullyShardedLayers(Layers layers, std::shared_ptr<detail::ShardedLayer> chosen = nullptr)
      : layers_(std::move(layers)), chosen_(std::move(chosen)) {}
  Sharded selected(bool recurse) const;

  Layers layers_;
  std::shared_ptr<detail::ShardedLayer> chosen_;  // Set if the handle stands for one unit of the layers.
};

/// Makes a unit of each layer, in place. Every rank of `axes.shard` keeps some rows of each parameter as its `local()`.
/// Calling a layer gathers its parameters, and backward leaves the reduced gradient in `local().grad()`. Parameters
/// that have values, and buffers, take the values of the first rank.
///
/// Sharding a layer is collective. A deferred layer is sharded as soon as it is built, so no rank holds two whole
/// layers.
///
/// To nest units, shard the inner layers first. The outer unit takes the parameters that are left, and its module must
/// call the inner modules through their `Layer`s. Inside a unit, ranks may take different branches. Ranks that call
/// different units, or call them in another order, throw an error that names both units.
FullyShardedLayers fully_shard(const Layers& layers, const DataAxes& axes, const ShardOptions& options = {});
/// Makes one unit of a single layer, such as the whole model around units that are sharded already.
FullyShardedLayers fully_shard(const Layer& layer, const DataAxes& axes, const ShardOptions& options = {});

}  // namespace braid
