#pragma once

#include <braid/nn/layer.h>

#include "nn/step_hooks.h"

#include <optional>
#include <set>

namespace braid::detail {

/// A module that a deferred layer has built, with its names and its function.
struct BuiltLayer {
  std::shared_ptr<torch::nn::Module> module;
  Layer::Forward forward;
  std::string prefix;
  bool has_own_casts = false;  ///< Whether the function was a `WithOwnCasts` before any transformation.
  /// The parameters that existed before the module was built, and that other deferred layers may thus hold too.
  Parameters captured;
  bool deferred = false;
};

/// The model of which traced layers each replay a part. A transformation that changes a module's `forward` must change
/// this model, since a traced layer's own module only holds parameters and buffers.
struct TracedSource {
  Layers layers;    ///< The layers of a `Sequence`, or else the whole model as one layer.
  int changes = 0;  ///< A transformation adds 1, and so makes the traces out of date.
};

/// What the copies of a `Layer` share.
struct LayerState : std::enable_shared_from_this<LayerState> {
  std::string name;
  double cost = 1;
  Layers parts;
  std::optional<std::string> whole;  ///< The name of the layer of which this layer is a part.
  std::vector<std::string> reads;
  std::set<std::string> optional_reads;  ///< Those of `reads` that may be missing.
  std::vector<std::string> writes;
  bool adds_loss = false;
  std::shared_ptr<TracedSource> source;  ///< Null unless the layer is traced.
  bool is_traced_model = false;          ///< Whether the layer stands for a whole model in a `TracedSource`.

  std::function<Layer::Body()> build;  ///< Empty once the layer is built.
  std::optional<uint64_t> seed;        ///< LibTorch's seed at the layer's first transformation.
  std::vector<std::function<void(Layer&)>> when_built;

  BuiltLayer built;
  Parameters parameters;
  std::vector<std::shared_ptr<StepHooks>> listeners;
  std::vector<Group> token_axes;  ///< The groups whose ranks hold different tokens, and run the layer together.

  /// The groups of the pipelines that run the layer on this rank, and on other ranks. Each expires with its pipeline.
  std::vector<std::weak_ptr<const Group>> local_pipelines;
  std::vector<std::weak_ptr<const Group>> remote_pipelines;

  /// Runs `build`, without changing the layer.
  BuiltLayer build_copy() const;
};

/// Has the layer tell `hooks` of its calls, and of the events of a schedule that runs it.
void listen(const Layer& layer, std::shared_ptr<StepHooks> hooks);

/// The group of a live pipeline that runs a deferred layer on other ranks, if this rank has no need to build the layer.
std::optional<Group> runs_only_on_others(const Layer& layer);

/// The layers, less the deferred ones that this rank has not built because a pipeline runs them on other ranks.
Layers without_remote_layers(Layers layers);

}  // namespace braid::detail
