#include <braid/lora/lora.h>
#include <braid/models/experts.h>

#include "autograd/forward_context.h"
#include "lora/interception.h"
#include "models/projection.h"
#include "nn/layer_state.h"
#include "support/choices.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>
#include <torch/nn/modules/linear.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <unordered_map>

namespace braid {
namespace {

using torch::nn::Module;

constexpr const char* kDownModule = "lora_A";
constexpr const char* kUpModule = "lora_B";
constexpr const char* kDropoutModule = "lora_dropout";

constexpr const char* kWeight = "weight";
constexpr std::array kExpertsWeights{"gate_proj", "up_proj", "down_proj"};

/// A linear module, or one of the projections of `Experts`, whose weight and adapter are stacks of matrices.
struct LinearSite {
  Module* module;
  std::string module_name;
  std::string member;  ///< The weight's name in the module, which is also that of A and B in the module's children.
  std::string name;    ///< Its name in the whole model.
  std::string target;  ///< The name that targets are matched with, which is that of its fused module if it is a part.
  Parameter weight;
};

std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

std::vector<LinearSite> linear_sites(Module& root, const std::string& prefix, const LoraOptions& options) {
  std::vector<LinearSite> sites;
  std::set<const Module*> seen;
  const auto add = [&](Module& module, const std::string& module_name, const std::string& member,
                       const at::Tensor& weight) {
    const std::string name = member == kWeight ? module_name : detail::qualified_name(module_name, member);
    std::string target = name;
    for (const auto& [whole, parts] : options.fused) {
      if (std::ranges::count(parts, last_part(name)) > 0) target = name.substr(0, name.rfind('.') + 1) + whole;
    }
    sites.push_back({&module, module_name, member, name, target, Parameter(weight, name)});
  };
  const auto visit = [&](Module& module, const std::string& name) {
    if (!seen.insert(&module).second) return;
    // The member, which a user may have tied to another module's weight, is what `forward` multiplies by.
    if (const auto* const stock = module.as<torch::nn::Linear>()) add(module, name, kWeight, stock->weight);
    if (const auto* const own = module.as<detail::decoder::LinearImpl>()) add(module, name, kWeight, own->weight);
    if (module.as<ExpertsImpl>() == nullptr) return;
    for (const char* member : kExpertsWeights)
      add(module, name, member, module.named_parameters(/*recurse=*/false)[member]);
  };
  visit(root, prefix);
  for (const auto& item : root.named_modules(prefix, /*include_self=*/false)) visit(*item.value(), item.key());
  return sites;
}

bool is_targeted(const LinearSite& site, const LoraOptions& options) {
  if (options.targets.empty()) return last_part(site.target) != "lm_head";
  return std::ranges::any_of(options.targets, [&](const auto& target) { return is_lora_target(site.target, target); });
}

/// Notes which targets the modules of a model match.
class TargetCheck {
 public:
  explicit TargetCheck(const LoraOptions& options) : options_(options), missing_(options.targets) {
    if (options.rank < 1) throw UsageError("LoRA's rank must be 1 or more, but is {}", options.rank);
    if (options.alpha && !(std::isfinite(*options.alpha) && *options.alpha > 0))
      throw UsageError("LoRA's alpha must be a finite number above 0, but is {}", *options.alpha);
    if (!(options.dropout >= 0 && options.dropout < 1))
      throw UsageError("LoRA's dropout must be at least 0 and below 1, but is {}", options.dropout);
  }

  void look_at(Module& module, const std::string& prefix) {
    for (const LinearSite& site : linear_sites(module, prefix, options_)) {
      has_match_ |= is_targeted(site, options_);
      std::erase_if(missing_, [&](const std::string& target) { return is_lora_target(site.target, target); });
      choices_.insert(last_part(site.target));
    }
  }

  bool is_satisfied() const { return has_match_ && missing_.empty(); }

  void finish() const {
    if (is_satisfied()) return;
    if (choices_.empty()) throw UsageError("LoRA needs a torch::nn::Linear to adapt, and the model has none");
    if (missing_.empty()) throw UsageError("the model's only linear module is lm_head; name it in LoRA's targets");
    throw UsageError("the LoRA target '{}' is no linear module of the model; {}", missing_.front(),
                     detail::suggest(missing_.front(), {choices_.begin(), choices_.end()}));
  }

 private:
  const LoraOptions& options_;
  std::vector<std::string> missing_;
  std::set<std::string> choices_;
  bool has_match_ = false;
};

// A tied weight may be distributed already, with the layer that was built first.
void freeze(const Parameter& parameter) {
  detail::ParameterState& state = detail::state_of(parameter);
  if (!state.frozen_in && (!state.placements.empty() || state.local.defined())) {
    throw UsageError(
        "parameter '{}' is distributed, or has a master weight; call add_lora before other transformations",
        parameter.name());
  }
  if (!state.frozen_in) state.frozen_in = parameter.tensor().scalar_type();
  parameter.tensor().requires_grad_(false);
  parameter.local().requires_grad_(false).mutable_grad().reset();
}

/// The child of that name, which is added if need be.
Module& child_of(Module& module, const char* name) {
  const auto children = module.named_children();
  return children.contains(name) ? *children[name] : *module.register_module(name, std::make_shared<Module>());
}

/// Adds A or B, which has the weight's shape with `rank` in dimension `dim`.
at::Tensor add_matrix(const LinearSite& site, const char* child, int64_t dim, const Init& init,
                      const LoraOptions& options) {
  std::vector<int64_t> shape = site.weight.shape().vec();
  shape.end()[dim] = options.rank;
  const Parameter matrix(Parameter(shape, init).tensor(),
                         detail::qualified_name(site.module_name, child) + "." + site.member);
  matrix.initialize(options.seed);
  const at::ScalarType dtype = detail::state_of(site.weight).frozen_in.value_or(site.weight.tensor().scalar_type());
  matrix.tensor().set_data(matrix.tensor().to(site.weight.tensor().device(), dtype));
  return child_of(*site.module, child).register_parameter(site.member, matrix.tensor());
}

/// Returns an adapter without its B.
detail::Adapter add_input_side(const LinearSite& site, const LoraOptions& options) {
  const int64_t in = site.weight.shape().back();
  const Init init{.std = 1 / std::sqrt(3 * static_cast<double>(std::max<int64_t>(in, 1)))};
  detail::Adapter adapter{.down = add_matrix(site, kDownModule, -2, init, options), .scale = options.scale()};
  if (options.dropout == 0) return adapter;
  adapter.dropout = std::make_shared<DropoutImpl>(options.dropout, site.target + "." + kDropoutModule);
  site.member == kWeight ? site.module->register_module(kDropoutModule, adapter.dropout)
                         : child_of(*site.module, kDropoutModule).register_module(site.member, adapter.dropout);
  adapter.dropout->train(site.module->is_training());
  // Under `Rowwise`, a rank has those features of the input of which it has the columns of A.
  adapter.dropout->set_locator([down = Parameter(adapter.down)](at::IntArrayRef shape) {
    std::vector<int64_t> offsets(shape.size());
    offsets.back() = down.offsets().back();
    return offsets;
  });
  return adapter;
}

/// The linear modules that one call of `add_lora` has come to, by their weights.
using KnownSites = std::unordered_map<detail::TensorId, LinearSite>;

/// Returns the sites that no other layer has too. An adapter belongs to a weight, so a target's must be its own.
std::vector<LinearSite> new_sites(std::vector<LinearSite> sites, const LoraOptions& options, KnownSites& known) {
  std::erase_if(sites, [&](const LinearSite& site) {
    const auto [entry, is_new] = known.emplace(detail::id_of(site.weight.tensor()), site);
    const LinearSite& first = entry->second;
    if (is_new && detail::adapter_of(site.weight.tensor()) != nullptr)
      throw UsageError("'{}' has a LoRA adapter already; call add_lora once, or after merge_lora", site.name);
    if (first.module != site.module && (is_targeted(first, options) || is_targeted(site, options)))
      throw UsageError("'{}' and '{}' share their weight; leave both out of LoRA's targets", first.name, site.name);
    return !is_new;
  });
  return sites;
}

void adapt(Module& module, const std::string& prefix, const LoraOptions& options, KnownSites& known) {
  const std::vector<LinearSite> sites = new_sites(linear_sites(module, prefix, options), options, known);
  for (const Parameter& parameter : parameters(module, prefix)) {
    if (!is_adapter(parameter.name())) freeze(parameter);
  }

  std::map<std::string, detail::Adapter> by_target;
  for (const LinearSite& site : sites) {
    if (!is_targeted(site, options)) continue;
    if (!by_target.contains(site.target)) by_target[site.target] = add_input_side(site, options);
    detail::Adapter adapter = by_target[site.target];
    if (adapter.down.size(-1) != site.weight.shape().back())
      throw UsageError("the parts of the fused module '{}' have inputs of different widths", site.target);
    adapter.up = add_matrix(site, kUpModule, -1, Init(), options);
    detail::attach_adapter(site.weight, std::move(adapter));
  }
}

/// Makes the layer's samples' keys known to its adapters while it runs.
void pass_sample_keys(Layer& layer) {
  const auto place = std::ranges::find(layer.reads(), kSampleKeys) - layer.reads().begin();
  const bool is_own_input = place < std::ssize(layer.reads());
  if (!is_own_input) layer.read(kSampleKeys);
  layer.wrap([=, state = &detail::state_of(layer)](Layer::Forward inner) {
    return [=, inner = std::move(inner)](Tensors inputs) {
      if (inputs.size() < state->reads.size() ||
          (inputs.back().defined() && state->reads.size() == 1 && inputs.back().is_floating_point())) {
        throw UsageError(
            "layer '{}' has LoRA's dropout, and so takes its samples' keys; pass them as the named input '{}'",
            state->name, kSampleKeys);
      }
      const auto keys = inputs.end() - std::ssize(state->reads) + place;
      const auto restore = c10::make_scope_exit([outer = std::exchange(detail::forward_modes().sample_keys, *keys)] {
        detail::forward_modes().sample_keys = outer;
      });
      if (!is_own_input) inputs.erase(keys);
      return inner(std::move(inputs));
    };
  });
}

/// Adds the module's adapted sites to `sites`, and counts the modules that hold each of its parameters.
void find_adapters(Module& module, const std::string& prefix, std::vector<LinearSite>& sites,
                   std::unordered_map<detail::TensorId, std::set<const Module*>>& holders) {
  for (const LinearSite& site : linear_sites(module, prefix, {})) {
    if (detail::adapter_of(site.weight.tensor()) != nullptr) sites.push_back(site);
  }
  const auto note = [&](const Module& holder) {
    for (const at::Tensor& tensor : holder.parameters(/*recurse=*/false))
      holders[detail::id_of(tensor)].insert(&holder);
  };
  note(module);
  for (const auto& child : module.modules(/*include_self=*/false)) note(*child);
}

void merge_modules(const std::vector<std::pair<Module*, std::string>>& modules) {
  std::vector<LinearSite> sites;
  std::unordered_map<detail::TensorId, std::set<const Module*>> holders;
  for (const auto& [module, prefix] : modules) find_adapters(*module, prefix, sites, holders);
  for (const LinearSite& site : sites) {
    const detail::ParameterState& state = detail::state_of(site.weight);
    if (state.fully_sharded || site.weight.local().sizes() != site.weight.shape()) {
      throw UsageError("'{}' is sharded; copy the model into a plain one with braid::gather_model, and merge that",
                       site.name);
    }
    if (holders[detail::id_of(site.weight.tensor())].size() > 1 || state.tie)
      throw UsageError("the weight of '{}' is tied to another module's, which merging its adapter would change",
                       site.name);
    if (!site.weight.has_value())
      throw UsageError("the weight of '{}' has no value yet to merge its adapter into", site.name);
  }
  const at::NoGradGuard no_grad;
  for (const LinearSite& site : sites) {
    const std::optional<detail::Adapter> adapter = std::exchange(detail::state_of(site.weight).adapter, {});
    if (!adapter) continue;  // Several layers hold the module.
    site.weight.assign(merged_weight(site.weight.local(), Parameter(adapter->down).local(),
                                     Parameter(adapter->up).local(), adapter->scale));
    for (const char* child : {kDownModule, kUpModule, kDropoutModule}) {
      if (site.module->named_children().contains(child)) site.module->unregister_module(child);
    }
  }
}

}  // namespace

bool is_lora_target(std::string_view module, std::string_view target) {
  return !target.empty() && module.ends_with(target) &&
         (module.size() == target.size() || module[module.size() - target.size() - 1] == '.');
}

bool is_adapter(std::string_view parameter) {
  const size_t dot = parameter.rfind('.');
  const std::string_view member = parameter.substr(dot + 1);
  if (member != kWeight && std::ranges::count(kExpertsWeights, member) == 0) return false;
  return is_lora_target(parameter.substr(0, dot), kDownModule) || is_lora_target(parameter.substr(0, dot), kUpModule);
}

void add_lora(const Layers& layers, const LoraOptions& options) {
  TargetCheck check(options);
  for (const Layer& layer : layers) {
    if (layer.is_built()) check.look_at(layer.module(), layer.prefix());
  }
  for (const Layer& layer : layers) {
    if (layer.is_built() || check.is_satisfied()) continue;
    const detail::BuiltLayer copy = detail::state_of(layer).build_copy();
    check.look_at(*copy.module, copy.prefix);
  }
  check.finish();

  const auto shared = std::make_shared<const LoraOptions>(options);
  const auto known = std::make_shared<KnownSites>();
  for (Layer layer : layers) {
    layer.when_built([shared, known](Layer& built) { adapt(built.module(), built.prefix(), *shared, *known); });
    if (options.dropout > 0) pass_sample_keys(layer);
  }
}

void add_lora(const Layer& model, const LoraOptions& options) { add_lora(Layers{model}, options); }

void add_lora(Module& model, const LoraOptions& options) {
  TargetCheck check(options);
  check.look_at(model, "");
  check.finish();
  KnownSites known;
  adapt(model, "", options, known);
}

// Each product of two floats is exact in a double, so the result does not depend on whether the BLAS fuses its sums.
at::Tensor merged_weight(const at::Tensor& weight, const at::Tensor& a, const at::Tensor& b, double scale) {
  const at::ScalarType dtype = at::promote_types(weight.scalar_type(), at::kFloat);
  if (weight.dim() == 3) {
    at::Tensor stack = weight.new_empty(weight.sizes(), dtype);
    for (int64_t i = 0; i < weight.size(0); ++i) stack[i].copy_(merged_weight(weight[i], a[i], b[i], scale));
    return stack;
  }
  const at::Tensor scaled = (b.to(dtype) * scale).to(at::kDouble);
  return at::mm(scaled, a.to(at::kDouble)).add_(weight).to(dtype);
}

void merge_lora(const Layers& layers) {
  const Layers here = detail::without_remote_layers(layers);
  std::vector<std::pair<Module*, std::string>> modules;
  for (const Layer& layer : here) modules.emplace_back(&layer.module(), layer.prefix());
  merge_modules(modules);
  for (Layer layer : here) layer.when_built([](Layer& /*built*/) {});  // The layer lists its parameters again.
}

void merge_lora(Module& model) { merge_modules({{&model, ""}}); }

}  // namespace braid
