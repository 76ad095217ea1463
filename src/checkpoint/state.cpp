#include <braid/checkpoint/state.h>
#include <braid/nn/script_module.h>

#include "nn/layer_state.h"
#include "nn/parameter_state.h"
#include "nn/replicas.h"
#include "nn/residence.h"
#include "torch_internals/tensor.h"

#include <ATen/ATen.h>
#include <torch/optim.h>

#include <unordered_map>

namespace braid {
namespace {

namespace optim = torch::optim;

template <typename Number>
Number number_in(const at::Tensor& saved, const std::string& name) {
  if (saved.defined() && saved.dim() == 0 && saved.is_floating_point() == std::is_floating_point_v<Number>) {
    return saved.item<Number>();
  }
  throw UsageError("'{}' was not saved as {}; add it as what it was", name,
                   std::is_floating_point_v<Number> ? "a double" : "an integer");
}

template <typename Number>
State::Entry number_entry(const std::string& name, Number& value) {
  return {.get = [&value] { return at::scalar_tensor(value, c10::CppTypeToScalarType<Number>::value); },
          .set = [&value, name](const at::Tensor& saved) { value = number_in<Number>(saved, name); },
          .compared = true};
}

/// The addresses of the numeric options that apply to a parameter, and null for one that is always 0. Checkpoints hold
/// them in this order, so it never changes.
using OptionFields = std::vector<double*>;

template <typename Options>
OptionFields adam_fields(Options& options) {
  auto& [beta1, beta2] = options.betas();
  return {&options.lr(), &options.weight_decay(), &options.eps(), &beta1, &beta2};
}

OptionFields fields_of(optim::OptimizerOptions& options) {
  if (auto* adamw = dynamic_cast<optim::AdamWOptions*>(&options)) return adam_fields(*adamw);
  if (auto* adam = dynamic_cast<optim::AdamOptions*>(&options)) return adam_fields(*adam);
  if (auto* sgd = dynamic_cast<optim::SGDOptions*>(&options)) {
    return {&sgd->lr(), &sgd->weight_decay(), &sgd->momentum(), &sgd->dampening()};
  }
  if (auto* adagrad = dynamic_cast<optim::AdagradOptions*>(&options)) {
    return {&adagrad->lr(), &adagrad->weight_decay(), &adagrad->eps(), &adagrad->lr_decay()};
  }
  auto& rmsprop = dynamic_cast<optim::RMSpropOptions&>(options);
  return {&rmsprop.lr(), &rmsprop.weight_decay(), &rmsprop.eps(), &rmsprop.momentum(), &rmsprop.alpha()};
}

/// For each option of an optimiser, the entry that loads it. Entries load in the order of their names, so that is the
/// least name among the parameters that share the option.
using OptionLoaders = std::map<const double*, std::string>;

void load_option(double* field, double saved, const std::string& name, OptionLoaders& loaders) {
  const std::string& loader = loaders.try_emplace(field, name).first->second;
  if (loader == name) *field = saved;
  if (*field == saved) return;
  throw UsageError("'{}' and '{}' differ, but belong to one parameter group here; make the groups that were saved",
                   loader, name);
}

/// An optimiser's options as a vector of doubles. Each parameter has its own entry, since another layout divides the
/// parameters among the ranks' optimisers in another way. The checkpoints of braid 0.1 lack these entries.
State::Entry options_entry(const std::string& name, const std::function<OptionFields()>& find_fields,
                           const std::shared_ptr<OptionLoaders>& loaders) {
  const auto get = [find_fields] {
    std::vector<double> values;
    for (const double* field : find_fields()) values.push_back(field == nullptr ? 0 : *field);
    return at::tensor(values);
  };
  const auto set = [find_fields, name, loaders](const at::Tensor& saved) {
    const OptionFields fields = find_fields();
    if (!saved.defined() || saved.sizes() != at::IntArrayRef{std::ssize(fields)}) {
      throw UsageError("'{}' holds the options of another kind of optimiser; load into the kind that was saved", name);
    }
    for (int64_t i = 0; i < std::ssize(fields); ++i) {
      if (fields[i] != nullptr) load_option(fields[i], saved[i].item<double>(), name, *loaders);
    }
  };
  return {.get = get, .set = set, .optional = true};
}

/// LibTorch shows a scheduler's step count only to its subclasses.
struct SchedulerAccess : optim::LRScheduler {
  static constexpr auto kStepCount = &SchedulerAccess::step_count_;
};

/// A stock optimiser's state of one parameter, which does not exist before the first step.
template <typename ParamState>
struct OptimizerFields {
  State& state;
  optim::Optimizer& optimizer;
  const Parameter& parameter;
  std::string prefix;

  template <typename Get, typename Set>
  void add(const std::string& field, std::optional<Parameter> like, const Get& get, const Set& set) const {
    void* const key = detail::id_of(parameter.local());
    auto& states = optimizer.state();
    const auto read = [&states, key, get] {
      return states.count(key) > 0 ? get(static_cast<ParamState&>(*states.at(key))) : at::Tensor();
    };
    const auto write = [&states, key, set](const at::Tensor& saved) {
      if (!saved.defined()) return static_cast<void>(states.erase(key));
      if (states.count(key) == 0) states[key] = std::make_unique<ParamState>();
      set(static_cast<ParamState&>(*states.at(key)), saved);
    };
    state.add(prefix + field, {read, write, std::move(like)});
  }

  void add_tensor(const std::string& field, at::Tensor& (ParamState::*member)() noexcept) const {
    add(field, parameter, std::mem_fn(member),
        [member](ParamState& own, const at::Tensor& saved) { (own.*member)() = saved; });
  }

  void add_step() const {
    add(
        "step", std::nullopt, [](const ParamState& own) { return at::scalar_tensor(own.step(), at::kLong); },
        [name = prefix + "step"](ParamState& own, const at::Tensor& saved) {
          own.step(number_in<int64_t>(saved, name));
        });
  }
};

template <typename ParamState>
void add_adam(const OptimizerFields<ParamState>& fields, bool amsgrad) {
  fields.add_step();
  fields.add_tensor("exp_avg", &ParamState::exp_avg);
  fields.add_tensor("exp_avg_sq", &ParamState::exp_avg_sq);
  if (amsgrad) fields.add_tensor("max_exp_avg_sq", &ParamState::max_exp_avg_sq);
}

void add_stock_state(State& state, optim::Optimizer& optimizer, const optim::OptimizerOptions& options,
                     const Parameter& parameter, const std::string& prefix) {
  if (const auto* adamw = dynamic_cast<const optim::AdamWOptions*>(&options)) {
    add_adam<optim::AdamWParamState>({state, optimizer, parameter, prefix}, adamw->amsgrad());
  } else if (const auto* adam = dynamic_cast<const optim::AdamOptions*>(&options)) {
    add_adam<optim::AdamParamState>({state, optimizer, parameter, prefix}, adam->amsgrad());
  } else if (dynamic_cast<const optim::SGDOptions*>(&options) != nullptr) {
    const OptimizerFields<optim::SGDParamState> fields{state, optimizer, parameter, prefix};
    fields.add_tensor("momentum_buffer", &optim::SGDParamState::momentum_buffer);
  } else if (dynamic_cast<const optim::AdagradOptions*>(&options) != nullptr) {
    const OptimizerFields<optim::AdagradParamState> fields{state, optimizer, parameter, prefix};
    fields.add_step();
    fields.add_tensor("sum", &optim::AdagradParamState::sum);
  } else if (const auto* rmsprop = dynamic_cast<const optim::RMSpropOptions*>(&options)) {
    const OptimizerFields<optim::RMSpropParamState> fields{state, optimizer, parameter, prefix};
    fields.add_step();
    fields.add_tensor("square_avg", &optim::RMSpropParamState::square_avg);
    if (rmsprop->momentum() > 0) fields.add_tensor("momentum_buffer", &optim::RMSpropParamState::momentum_buffer);
    if (rmsprop->centered()) fields.add_tensor("grad_avg", &optim::RMSpropParamState::grad_avg);
  } else {
    throw UsageError(
        "a State knows the optimisers SGD, Adam, AdamW, Adagrad and RMSprop; add another's tensors by name");
  }
}

}  // namespace

State& State::add(const std::string& name, Entry entry) {
  if (name.empty() || name == "__metadata__") throw UsageError("'{}' cannot be a name in a state", name);
  if (entries_.contains(name)) {
    throw UsageError("the state has '{}' already; add each thing once, under a name of its own", name);
  }
  entries_[name] = std::move(entry);
  return *this;
}

State& State::annotate(const std::string& name, std::string text) {
  annotations_[name] = std::move(text);
  return *this;
}

State& State::set_permissions(std::filesystem::perms permissions) {
  permissions_ = permissions;
  return *this;
}

State& State::set_provisional(bool provisional) {
  provisional_ = provisional;
  return *this;
}

// A new pipeline's own parameters may still be on the ranks that trained them last. Loading those is right, and saving
// them throws.
bool State::Owner::is_on_other_ranks() const {
  return detail::is_remote(tensor) && (!named_directly || detail::find_state(tensor)->local_pipeline.expired());
}

void State::set_owner(const std::string& prefix, const Parameter& parameter) {
  for (auto entry = entries_.lower_bound(prefix); entry != entries_.end() && entry->first.starts_with(prefix);
       ++entry) {
    owners_[entry->first] = {parameter.tensor(), /*named_directly=*/true};
  }
}

std::map<std::string, State::Entry> State::entries() const {
  std::map<std::string, Entry> present = entries_;
  for (const auto& [name, owner] : owners_) {
    if (owner.is_on_other_ranks()) present.erase(name);
  }
  return present;
}

std::vector<std::string> State::left_to_others(const Group& world) const {
  for (const Group& pipeline : pipelines_) {
    for (int rank = 0; rank < pipeline.size(); ++rank) {
      if (world.includes(pipeline, rank)) continue;
      throw UsageError(
          "the state has layers that rank {} of the pipeline on '{}' runs; save over the group of all ranks", rank,
          pipeline.name());
    }
  }
  std::vector<std::string> names;
  for (const auto& [name, owner] : owners_) {
    if (owner.is_on_other_ranks()) names.push_back(name);
  }
  return names;
}

State& State::add(const Parameters& parameters) {
  for (const Parameter& parameter : parameters) {
    add(parameter.name(), {.get = [parameter] { return parameter.local(); }, .like = parameter});
    owners_[parameter.name()] = {parameter.tensor(), /*named_directly=*/true};
  }
  return *this;
}

State& State::add_model(const Parameters& parameters, const NamedTensors& buffers) {
  add(parameters);
  for (const Parameter& parameter : parameters) owners_[parameter.name()] = {parameter.tensor()};
  for (const auto& [name, buffer] : buffers) {
    add(name, Entry{[own = buffer] { return own; }});
    owners_[name] = {buffer};
  }
  return *this;
}

State& State::add(const Layers& layers) {
  for (const Layer& layer : layers) {
    const std::optional<Group> pipeline = detail::runs_only_on_others(layer);
    if (pipeline && std::ranges::count(pipelines_, *pipeline) == 0) pipelines_.push_back(*pipeline);
  }
  const Layers built_here = detail::without_remote_layers(layers);
  return add_model(parameters(built_here), detail::named_buffers(built_here));
}

State& State::add(const torch::nn::Module& module) {
  return add_model(parameters(module), detail::named_buffers(module));
}

State& State::add(const torch::jit::Module& module) { return add(ScriptModuleImpl(module)); }

State& State::add(Optimizer& optimizer, const std::string& prefix) {
  const auto loaders = std::make_shared<OptionLoaders>();
  for (Optimizer::Slot& slot : optimizer.slots()) {
    const std::string name = fmt::format("{}.{}.", prefix, slot.parameter.name());
    for (auto& [field, tensor] : slot.state) {
      const auto set = [own = &tensor, &optimizer, &slot](const at::Tensor& saved) {
        *own = saved.defined() ? saved.to(optimizer.state_device(slot.parameter)) : saved;
      };
      add(name + field, {[own = &tensor] { return *own; }, set, slot.parameter});
    }
    add(name + "step", slot.steps);
    const auto find_fields = [&optimizer, &slot] { return optimizer.numeric_options(slot.parameter); };
    add(name + "options", options_entry(name + "options", find_fields, loaders));
    set_owner(name, slot.parameter);
  }
  return *this;
}

State& State::add(optim::Optimizer& optimizer, const Parameters& parameters, const std::string& prefix) {
  std::unordered_map<detail::TensorId, Parameter> by_box;
  for (const Parameter& parameter : parameters) by_box.emplace(detail::id_of(parameter.local()), parameter);
  const auto loaders = std::make_shared<OptionLoaders>();
  auto& groups = optimizer.param_groups();
  // NOLINTNEXTLINE(modernize-loop-convert): the entries keep the index, since adding a group moves the others.
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const at::Tensor& tensor : groups[group].params()) {
      const auto found = by_box.find(detail::id_of(tensor));
      if (found == by_box.end()) {
        throw UsageError(
            "the optimiser has a tensor that is none of the parameters'; make it from their local_tensors");
      }
      const std::string own = fmt::format("{}.{}.", prefix, found->second.name());
      add_stock_state(*this, optimizer, groups[group].options(), found->second, own);
      const auto find_fields = [&groups, group] { return fields_of(groups[group].options()); };
      add(own + "options", options_entry(own + "options", find_fields, loaders));
      set_owner(own, found->second);
    }
  }
  return *this;
}

State& State::add(optim::LRScheduler& scheduler, const std::string& name) {
  unsigned& steps = scheduler.*SchedulerAccess::kStepCount;
  return add(name, {.get = [&steps] { return at::scalar_tensor(static_cast<int64_t>(steps), at::kLong); },
                    .set = [&steps, name](const at::Tensor& saved) { steps = number_in<int64_t>(saved, name); },
                    .compared = true});
}

State& State::add(const std::string& name, const at::Tensor& tensor) {
  return add(name, {.get = [tensor] { return tensor; }, .compared = true});
}

State& State::add(const std::string& name, const at::Tensor& box, const Parameter& like) {
  return add(name, {.get = [box] { return box; }, .like = like});
}

State& State::add(const std::string& name, int64_t& value) { return add(name, number_entry(name, value)); }

State& State::add(const std::string& name, double& value) { return add(name, number_entry(name, value)); }

State& State::add(const std::string& name, std::string& value) {
  const auto set = [&value, name](const at::Tensor& saved) {
    if (!saved.defined() || saved.dim() != 1 || saved.scalar_type() != at::kByte) {
      throw UsageError("'{}' was not saved as a string; add it as what it was", name);
    }
    value.assign(static_cast<const char*>(saved.const_data_ptr()), saved.numel());
  };
  const auto get = [&value] { return at::from_blob(value.data(), {std::ssize(value)}, at::kByte); };
  return add(name, {.get = get, .set = set, .compared = true});
}

}  // namespace braid
