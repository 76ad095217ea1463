#pragma once

#include <braid/comm/group.h>
#include "nn/exact_sums.h"
#include <braid/nn/layer.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

namespace braid {

namespace detail {
class ShardedLayer;
}  // namespace detail

/// The two axes of data parallelism. `replicate` alone is DDP, `shard` alone FSDP, and both HSDP.
struct DataAxes {
  DataAxes(Group shard) : shard(std::move(shard)) {}  // NOLINT(google-explicit-constructor)
  DataAxes(Group replicate, Group shard) : replicate(std::move(replicate)), shard(std::move(shard)) {}

  Group replicate;
  Group shard;
};

/// Where a microbatch's gradient is added to those before it.
enum class Accumulation : uint8_t {
  Reduced,    ///< After the reduce-scatter and the all-reduce: least memory.
  Sharded,    ///< After the reduce-scatter, without an all-reduce.
  Unsharded,  ///< On the rank that computed it: least traffic.
};

struct ShardOptions {
  /// Whether a unit frees its gathered parameters after forward, and gathers them again for backward. By default it
  /// does, except in a `Pipeline`, where a stage stays gathered from UNSHARD to RESHARD.
  std::optional<bool> reshard_after_forward;

  /// By default `Reduced`, and `Unsharded` in a `Pipeline`. The last microbatch of a pipeline's step always completes
  /// the reduction.
  std::optional<Accumulation> accumulation;

  /// Whether the next unit is gathered, and the last one reduced, while a unit computes. That takes the memory of two
  /// more units. The next is the neighbour in the list given to `fully_shard`. By default it is on, except over shared
  /// memory, where the same cores would do both.
  std::optional<bool> overlap;

  /// The dtype of the gathered parameters and of the layers' floating inputs. Shards keep the module's dtype, and
  /// gradients are accumulated and reduced in float32 or wider.
  std::optional<at::ScalarType> compute_dtype;

  /// Mean or Sum, over both axes.
  Reduce reduce = Reduce::Mean;

  /// Above 0, gradients are sums that no order changes, of at most so many terms: one for each use of a parameter in
  /// each microbatch of each rank. They are doubles until `round_exact_gradients`. Needs `Reduce::Sum`.
  int64_t exact_terms = 0;
};

/// Layers that `fully_shard` has made units of. They stay so without this handle. Every rank makes the same calls.
class FullyShardedLayers {
 public:
  /// Those of nested units too. An optimiser takes `local_tensors` of them.
  Parameters parameters() const;

  /// The unit, at any depth, of the layer called `name`.
  FullyShardedLayers operator[](std::string_view name) const;

  /// With false, backward keeps the unsharded gradient, until one with true reduces it. With `recurse`, each setter
  /// applies to nested units too.
  void set_requires_gradient_sync(bool sync, bool recurse = true) const;
  /// With false, backward keeps the reduce-scattered gradient, until one with true all-reduces it.
  void set_requires_all_reduce(bool all_reduce, bool recurse = true) const;
  /// Sets both of the above.
  void set_accumulation(Accumulation accumulation, bool recurse = true) const;
  void set_reshard_after_forward(bool reshard, bool recurse = true) const;

  /// Copies of the whole parameters and of this rank's buffers, by name. Collective.
  NamedTensors full_state() const;

 private:
  friend FullyShardedLayers fully_shard(const Layers& layers, const DataAxes& axes, const ShardOptions& options);
  using Sharded = std::vector<std::shared_ptr<detail::ShardedLayer>>;

  FullyShardedLayers(Layers owners, Sharded layers) : owners_(std::move(owners)), layers_(std::move(layers)) {}
  Sharded selected(bool recurse) const;

  Layers owners_;  // Keep the modules alive.
  Sharded layers_;
};

/// Makes a unit of each layer, in place: every rank of `axes.shard` keeps some rows of each parameter as its `local()`,
/// calling the layer gathers them, and backward leaves the reduced gradient in `local().grad()`. Collective.
///
/// Deferred layers are built one at a time. Parameters that have values, and buffers, take those of the first rank.
/// To nest units, shard the inner layers first: the outer takes the parameters that are left, and its module must call
/// them through their `Layer`s. Inside a unit, ranks may take different branches. Ranks that call different units, or
/// call them in another order, throw an error that names both.
FullyShardedLayers fully_shard(const Layers& layers, const DataAxes& axes, const ShardOptions& options = {});
FullyShardedLayers fully_shard(const Layer& layer, const DataAxes& axes, const ShardOptions& options = {});

}  // namespace braid
