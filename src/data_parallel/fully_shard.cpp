#include <braid/data_parallel/fully_shard.h>

#include "data_parallel/fsdp_context.h"
#include "data_parallel/token_axes.h"
#include "nn/layer_state.h"
#include "nn/master_weights.h"
#include "nn/replicas.h"
#include "support/choices.h"

#include <algorithm>
#include <unordered_set>

namespace braid {
namespace {

using detail::ShardedLayer;
using ShardedLayers = std::vector<ShardedLayer::Ptr>;

template <typename T>
void append_once(std::vector<T>& items, const T& item) {
  if (std::ranges::find(items, item) == items.end()) items.push_back(item);
}

[[noreturn]] void refuse_exact_mean() {
  throw UsageError("a mean is not exact; with exact_terms, set ShardOptions::reduce to Reduce::Sum and scale the loss");
}

void check_sharding(const DataAxes& axes, const ShardOptions& options) {
  if (axes.shard.size() > 1 && axes.shard == axes.replicate) {
    throw UsageError("group '{}' is both axes of fully_shard; pass two axes of a mesh, or one group to shard over",
                     axes.shard.name());
  }
  if (options.reduce != Reduce::Mean && options.reduce != Reduce::Sum) {
    throw UsageError("gradients are reduced by mean or sum, but ShardOptions::reduce is {}", to_string(options.reduce));
  }
  detail::check_precision({options.compute_dtype, options.exact_terms});
  if (options.exact_terms > 0 && options.reduce != Reduce::Sum) refuse_exact_mean();
}

// What a module holds, down to the modules of layers that are sharded already.
struct Holdings {
  std::unordered_set<detail::TensorId> parameters;
  ShardedLayers nested;

  void collect(const torch::nn::Module& module, const ShardedLayers& sharded) {
    for (const at::Tensor& tensor : module.parameters(/*recurse=*/false)) parameters.insert(detail::id_of(tensor));
    for (const auto& child : module.children()) {
      bool is_nested = false;
      for (const auto& layer : sharded) {
        if (&layer->module() != child.get()) continue;
        append_once(nested, layer);
        is_nested = true;
      }
      if (!is_nested) collect(*child, sharded);
    }
  }
};

// The unit that has the parameter already, if there is one.
std::shared_ptr<detail::Unit> unit_of(const Parameter& parameter, const Layer& layer, const ShardedLayers& sharded) {
  if (!detail::state_of(parameter).fully_sharded) return nullptr;
  for (const auto& owner : sharded) {
    for (const auto& unit : owner->units()) {
      if (unit->find(parameter.tensor()) != nullptr) return unit;
    }
  }
  throw UsageError("parameter '{}' of layer '{}' was sharded by a layer that is gone; keep that layer, and call it",
                   parameter.name(), layer.name());
}

ShardedLayer::Ptr shard_layer(Layer& layer, const DataAxes& axes, const ShardOptions& options,
                              detail::FsdpContext& context) {
  const ShardedLayers sharded = context.layers();
  const auto& listeners = detail::state_of(layer).listeners;
  if (std::ranges::find_first_of(listeners, sharded) != listeners.end()) {
    throw UsageError("layer '{}' is sharded already; pass each layer to fully_shard once", layer.name());
  }
  Holdings holdings;
  holdings.collect(layer.module(), sharded);

  Parameters own;
  ShardedLayer::Units units;
  for (const Parameter& parameter : layer.parameters()) {
    if (!holdings.parameters.contains(detail::id_of(parameter.tensor()))) continue;
    const detail::ParameterState& state = detail::state_of(parameter);
    if (state.on_gradient)
      throw UsageError("parameter '{}' is data parallel already; wrap or shard a model once", parameter.name());
    if (state.precision.exact_terms > 0 && options.reduce != Reduce::Sum) refuse_exact_mean();
    if (const auto unit = unit_of(parameter, layer, sharded)) {
      append_once(units, unit);
    } else {
      own.push_back(parameter);
    }
  }
  const std::vector<detail::ReductionSet> sets = detail::reduction_sets(own, axes);
  NamedTensors buffers = detail::named_buffers(layer.module(), layer.prefix());
  for (const auto& [cut_over, parameters] : sets) {
    const DataAxes holders = context.holders(axes, cut_over);
    detail::replicate(parameters, buffers, holders.shard);
    detail::replicate(parameters, std::exchange(buffers, {}), holders.replicate);
  }
  detail::apply_precision(layer, own, {options.compute_dtype, options.exact_terms});
  for (const auto& [cut_over, parameters] : sets) {
    if (!parameters.empty())
      units.push_back(
          std::make_shared<detail::Unit>(layer.name(), parameters, context.holders(axes, cut_over), options));
  }

  auto result = std::make_shared<ShardedLayer>(layer, std::move(units), std::move(holdings.nested), axes, options);
  detail::listen(layer, result);
  layer.wrap([result](Layer::Forward inner) {
    return [result, inner = std::move(inner)](Tensors inputs) { return result->forward(inner, std::move(inputs)); };
  });
  return result;
}

}  // namespace

FullyShardedLayers fully_shard(const Layers& layers, const DataAxes& axes, const ShardOptions& options) {
  check_sharding(axes, options);
  const auto neighbours = std::make_shared<std::vector<std::weak_ptr<ShardedLayer>>>(layers.size() + 2);
  for (size_t place = 1; Layer layer : layers) {
    layer.when_built([=, context = detail::FsdpContext::of_this_thread()](Layer& built) {
      const auto sharded = shard_layer(built, axes, options, *context);
      context->add(sharded);
      (*neighbours)[place] = sharded;
      if (const auto previous = (*neighbours)[place - 1].lock()) sharded->follow(previous);
      if (const auto next = (*neighbours)[place + 1].lock()) next->follow(sharded);
    });
    ++place;
  }
  return FullyShardedLayers(layers);
}

FullyShardedLayers fully_shard(const Layer& layer, const DataAxes& axes, const ShardOptions& options) {
  return fully_shard(Layers{layer}, axes, options);
}

FullyShardedLayers::Sharded FullyShardedLayers::selected(bool recurse) const {
  Sharded all;
  if (chosen_) all.push_back(chosen_);
  for (const Layer& layer : chosen_ ? Layers() : layers_) {
    layer.module();  // Builds and shards a deferred layer.
    for (const auto& listener : detail::state_of(layer).listeners) {
      if (auto sharded = std::dynamic_pointer_cast<ShardedLayer>(listener)) all.push_back(std::move(sharded));
    }
  }
  for (size_t i = 0; recurse && i < all.size(); ++i) {
    for (const auto& layer : all[i]->nested()) append_once(all, layer);
  }
  return all;
}

Parameters FullyShardedLayers::parameters() const {
  return chosen_ ? chosen_->parameters() : braid::parameters(layers_);
}

FullyShardedLayers FullyShardedLayers::operator[](std::string_view name) const {
  std::vector<std::string> names;
  for (const auto& layer : selected(/*recurse=*/true)) {
    if (layer->name() == name) return FullyShardedLayers(layers_, layer);
    names.push_back(layer->name());
  }
  throw UsageError("no sharded layer is named '{}'; {}", name, detail::suggest(name, names));
}

void FullyShardedLayers::set_requires_gradient_sync(bool sync, bool recurse) const {
  for (const auto& layer : selected(recurse)) {
    for (const auto& unit : layer->units()) unit->requires_gradient_sync = sync;
  }
}

void FullyShardedLayers::set_requires_all_reduce(bool all_reduce, bool recurse) const {
  for (const auto& layer : selected(recurse)) {
    for (const auto& unit : layer->units()) unit->requires_all_reduce = all_reduce;
  }
}

void FullyShardedLayers::set_accumulation(Accumulation accumulation, bool recurse) const {
  for (const auto& layer : selected(recurse)) {
    for (const auto& unit : layer->units()) unit->set_accumulation(accumulation);
  }
}

void FullyShardedLayers::set_reshard_after_forward(bool reshard, bool recurse) const {
  for (const auto& layer : selected(recurse)) layer->set_reshard_after_forward(reshard);
}

NamedTensors FullyShardedLayers::full_state() const {
  NamedTensors state;
  for (const Parameter& parameter : parameters()) state[parameter.name()] = parameter.gather(parameter.local());
  for (const auto& layer : selected(/*recurse=*/false)) {
    for (const auto& [name, buffer] : detail::named_buffers(layer->module(), layer->prefix())) {
      state[name] = buffer.clone();
    }
  }
  return state;
}

}  // namespace braid
