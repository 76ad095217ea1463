#include <braid/tensor_parallel/parallelize.h>

#include "autograd/forward_context.h"
#include "nn/layer_state.h"
#include "nn/parameter_state.h"
#include "nn/replicas.h"
#include "nn/stock_calls.h"
#include "support/choices.h"
#include "tensor_parallel/outside_uses.h"
#include "tensor_parallel/region.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>

namespace braid {
namespace {

// What is left of `pattern` behind `name`, if it begins with that.
std::optional<std::string_view> behind(std::string_view pattern, std::string_view name) {
  const auto take_part = [](std::string_view& text) {
    const std::string_view part = text.substr(0, text.find('.'));
    text.remove_prefix(std::min(part.size() + 1, text.size()));
    return part;
  };
  while (!name.empty()) {
    const std::string_view wanted = take_part(pattern);
    if (const std::string_view part = take_part(name); wanted != "*" && wanted != part) return std::nullopt;
  }
  return pattern;
}

void wrap_layer(Layer& layer, const Hookable::Hook& hook) {
  layer.wrap([hook](Layer::Forward inner) { return std::bind_front(hook, std::move(inner)); });
}

void wrap_module(torch::nn::Module& module, const std::string& name, const Hookable::Hook& hook) {
  auto* const hookable = dynamic_cast<Hookable*>(&module);
  if (hookable == nullptr) {
    throw UsageError("the style of '{}' must run around its forward; declare it as braid::Hooked<...> in place of {}",
                     name, module.name());
  }
  hookable->add_hook(hook);
}

/// Outside its region, a tensor-parallel module would leave wrong gradients.
Hookable::Hook only_inside_region(const std::string& name, const Hookable::Hook& hook) {
  return [hook, name](const Hookable::Forward& inner, Tensors inputs) {
    if (!detail::forward_modes().tensor_parallel) {
      throw UsageError(
          "'{}' is tensor-parallel; call the model through the braid::Layers that were parallelized, or copy it into a "
          "plain module with braid::gather_model",
          name);
    }
    return hook(inner, std::move(inputs));
  };
}

/// Whether the plan's ranks hold different tokens, and so are data-parallel for all that the plan leaves out.
bool splits_tokens(const Plan& plan) {
  const auto splits = [](const auto& entry) { return entry.second.splits_tokens(); };
  const auto first = std::ranges::find_if(plan, splits);
  const auto other = std::ranges::find_if_not(plan, splits);
  if (first == plan.end() || other == plan.end()) return first != plan.end();
  throw UsageError(
      "the style of '{}' is for ranks that hold different tokens, but that of '{}' is for ranks that hold the same "
      "tokens; put them in two plans, and call parallelize with a group for each",
      first->first, other->first);
}

/// Applies a plan to one layer after another, as they are built.
class Planner {
 public:
  Planner(Group group, Plan plan) : group_(std::move(group)), plan_(std::move(plan)) {
    if (!splits_tokens(plan_)) region_ = std::make_shared<detail::Region>(group_);
  }

  void transform(Layer& layer, const detail::LayerEdge& edge) {
    const std::shared_ptr<detail::TracedSource>& source = detail::state_of(layer).source;
    if (!source) {
      divide(layer);
    } else if (sources_.insert(source.get()).second) {
      // Every rank traces the whole forward, so the plan goes to the whole model, and the next trace follows its hooks.
      for (Layer& original : source->layers) divide(original);
      if (region_) region_->enclose_added_losses(source->layers);
      ++source->changes;
    }
    detail::guard_serialization(layer);
    if (!region_) return detail::state_of(layer).token_axes.push_back(group_);
    region_->enclose(layer, edge);
    if (group_.size() > 1) outside_uses_.watch(layer, edge);
  }

 private:
  void divide(Layer& layer) {
    Parameters fresh;
    for (const Parameter& parameter : layer.parameters()) {
      if (cuts_.contains(detail::id_of(parameter.tensor()))) continue;
      check_order(parameter);
      detail::ParameterState& state = detail::state_of(parameter);
      if (!region_ && group_.size() > 1) state.token_axes.push_back(group_);
      // This group's ranks may hold different experts.
      if (state.cut_over.size() == 1) fresh.push_back(parameter);
    }
    detail::replicate(fresh, detail::named_buffers(layer.module(), layer.prefix()), group_);

    planned_.clear();
    for (const auto& [pattern, style] : plan_) {
      if (const auto rest = behind(pattern, layer.prefix())) apply_entry(layer, pattern, *rest, style);
    }
    for (const Parameter& parameter : layer.parameters()) {
      if (std::ranges::find(planned_, parameter) == planned_.end()) cut(parameter, {});
    }
  }

  // The ranks' parts of one dimension, or none for a replicated parameter.
  struct Cut {
    int64_t dim = 0;
    std::vector<Range> parts;

    bool operator==(const Cut&) const = default;
  };

  void check_order(const Parameter& parameter) const {
    const detail::ParameterState& state = detail::state_of(parameter);
    const bool is_late = region_ && !(state.placements.empty() && state.token_axes.empty());
    if (is_late || state.on_gradient || !parameter.local().is_same(parameter.tensor())) {
      throw UsageError(
          "parameter '{}' is distributed already; call parallelize once for tensor parallelism, then for context and "
          "expert parallelism, and all of that before set_precision and data parallelism",
          parameter.name());
    }
  }

  void apply_entry(Layer& layer, const std::string& pattern, std::string_view rest, const Style& style) {
    std::vector<std::string> names;
    bool found = false;
    for (const auto& item : layer.module().named_modules()) {
      const std::string name = detail::qualified_name(layer.prefix(), item.key());
      if (!name.empty()) names.push_back(name);
      if (behind(rest, item.key()) != "") continue;
      found = true;
      const auto wrap = [&](const Hookable::Hook& hook) {
        if (rest.empty()) return wrap_layer(layer, hook);
        wrap_module(*item.value(), name, region_ ? only_inside_region(name, hook) : hook);
      };
      style({name, *item.value(), group_.tagged(name), wrap, std::bind_front(&Planner::shard, this)});
    }
    // What it names may be in another part of the layer, or in a layer beside a traced model.
    if (!found && !layer.is_part() && !detail::state_of(layer).is_traced_model) {
      throw UsageError("the plan names '{}', which is no module of layer '{}'; {}", pattern, layer.name(),
                       detail::suggest(pattern, names));
    }
  }

  Range shard(const Parameter& parameter, int64_t dim, const Partition& partition) {
    Cut wanted{dim};
    for (int rank = 0; rank < group_.size(); ++rank) {
      wanted.parts.push_back(partition(parameter.shape()[dim], rank, group_.size()));
    }
    planned_.push_back(parameter);
    cut(parameter, wanted);
    // The rows of a weight are those of its adapter's B, and the columns those of A. The other matrix is replicated.
    // A stack of experts' weights has its experts in both.
    if (const detail::Adapter* const adapter = detail::adapter_of(parameter.tensor())) {
      const int64_t columns = std::ssize(parameter.shape()) - 1;
      if (dim != columns) shard(Parameter(adapter->up, parameter.name()), dim, partition);
      if (dim != columns - 1) shard(Parameter(adapter->down, parameter.name()), dim, partition);
    }
    return wanted.parts[group_.rank()];
  }

  void cut(const Parameter& parameter, const Cut& wanted) {
    if (const auto [known, is_new] = cuts_.try_emplace(detail::id_of(parameter.tensor()), wanted); !is_new) {
      if (known->second == wanted) return;
      throw UsageError(
          "the plan divides the tied parameter '{}' in two ways; give the modules that share it matching "
          "styles, such as VocabularyParallel and LossParallel, or leave all of them out",
          parameter.name());
    }
    seen_.push_back(parameter);
    if (wanted.parts.empty()) {
      // Without a region, data parallelism sums the gradient.
      if (region_) detail::add_placement(parameter, {.group = group_, .partial = true});
      return;
    }

    const Range own = wanted.parts[group_.rank()];
    if (!region_) cut_over_token_axis(parameter, wanted.dim);
    detail::keep_box(parameter, parameter.tensor(), wanted.dim, own.start);
    const at::Tensor part = parameter.tensor().variable_data().narrow(wanted.dim, own.start, own.length);
    parameter.tensor().set_data(parameter.has_value() ? part.clone(at::MemoryFormat::Contiguous)
                                                      : at::empty(part.sizes(), part.options()));
    const Group twins = ranks_with_own_part(parameter, wanted);
    detail::add_placement(parameter, {.group = group_, .sharded = true, .repeated = twins.rank() > 0});
    if (twins.size() > 1) detail::add_placement(parameter, {.group = twins, .partial = true});
  }

  void cut_over_token_axis(const Parameter& parameter, int64_t dim) const {
    Group& cut_over = detail::state_of(parameter).cut_over;
    if (cut_over.size() > 1 || parameter.tensor().size(dim) != parameter.shape()[dim]) {
      throw UsageError(
          "an earlier plan has cut '{}' along dimension {} or among ranks that hold different tokens, so '{}' cannot "
          "cut it again; leave it out of one plan",
          parameter.name(), dim, group_.name());
    }
    cut_over = group_;
  }

  Group ranks_with_own_part(const Parameter& parameter, const Cut& cut) {
    std::vector<int> first_holders;
    int64_t covered = 0;
    bool repeats = false;
    for (int rank = 0; rank < group_.size(); ++rank) {
      const Range part = cut.parts[rank];
      const auto first = part.length == 0 ? rank : std::ranges::find(cut.parts, part) - cut.parts.begin();
      first_holders.push_back(static_cast<int>(first));
      repeats |= first != rank;
      if (first == rank && part.length > 0) covered = part.start == covered ? covered + part.length : -1;
    }
    if (covered != parameter.shape()[cut.dim]) {
      throw UsageError(
          "the partition of '{}' must cover its {} indices in rank order, with parts that are equal or "
          "disjoint",
          parameter.name(), parameter.shape()[cut.dim]);
    }
    if (!repeats) return {};
    const auto [entry, is_new] = twins_.try_emplace(first_holders);
    if (is_new) entry->second = group_.split(first_holders[group_.rank()], group_.name());
    return entry->second;
  }

  Group group_;
  Plan plan_;
  std::shared_ptr<detail::Region> region_;  // Null if the plan splits tokens.
  detail::OutsideUses outside_uses_;
  std::unordered_map<detail::TensorId, Cut> cuts_;
  Parameters seen_;  // Keeps the tensors of `cuts_` alive.
  std::map<std::vector<int>, Group> twins_;
  std::set<const detail::TracedSource*> sources_;
  Parameters planned_;  // Of the present layer.
};

/// The layers, with the model that has been traced in place of those that replay it.
Layers with_traced_models(const Layers& layers) {
  Layers originals;
  std::set<const detail::TracedSource*> sources;
  for (const Layer& layer : layers) {
    const std::shared_ptr<detail::TracedSource>& source = detail::state_of(layer).source;
    if (!source) {
      originals.push_back(layer);
    } else if (sources.insert(source.get()).second) {
      originals.insert(originals.end(), source->layers.begin(), source->layers.end());
    }
  }
  return originals;
}

/// Throws unless each entry of the plan is for one of the layers. A traced model has no name, so its modules count.
void check_names(const Layers& layers, const Plan& plan) {
  std::vector<std::string> names;
  std::vector<std::string> modules;
  for (const Layer& layer : with_traced_models(layers)) {
    if (!detail::state_of(layer).is_traced_model) {
      names.push_back(layer.name());
    } else {
      std::ranges::copy(layer.module().named_modules("", /*include_self=*/false).keys(), std::back_inserter(modules));
    }
  }
  for (const auto& entry : plan) {
    const std::string& pattern = entry.first;
    if (std::ranges::any_of(names, [&](const auto& name) { return behind(pattern, name).has_value(); })) continue;
    if (std::ranges::any_of(modules, [&](const auto& name) { return behind(pattern, name) == ""; })) continue;
    std::ranges::copy(modules, std::back_inserter(names));
    throw UsageError("the plan names '{}', which is in no layer of the model; {}", pattern,
                     detail::suggest(pattern, names));
  }
}

}  // namespace

void parallelize(const Layers& layers, const Group& group, const Plan& plan) {
  check_names(layers, plan);
  const auto planner = std::make_shared<Planner>(group, plan);
  const bool sharded_output = std::ranges::any_of(plan, [](const auto& entry) { return entry.second.shards_output(); });
  std::set<std::string> written;
  for (size_t i = 0; i < layers.size(); ++i) {
    Layer layer = layers[i];
    detail::LayerEdge edge{.first = i == 0,
                           .last = i + 1 == layers.size(),
                           .adds_loss = layer.adds_loss(),
                           .sharded_output = sharded_output};
    for (const std::string& value : layer.reads()) edge.named_inputs.push_back(!written.contains(value));
    written.insert(layer.writes().begin(), layer.writes().end());
    layer.when_built([planner, edge](Layer& built) { planner->transform(built, edge); });
  }
  const Layers originals = with_traced_models(layers);
  for (const auto& entry : plan) {
    const auto is_named = [&entry](const Layer& layer) { return behind(entry.first, layer.name()).has_value(); };
    entry.second.apply_onwards({std::ranges::find_if(originals, is_named), originals.end()}, group);
  }
}

void parallelize(const Layer& model, const Group& group, const Plan& plan) { parallelize(Layers{model}, group, plan); }

}  // namespace braid
