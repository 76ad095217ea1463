#include <braid/checkpoint/state.h>
#include <braid/nn/replicas.h>

#include <ATen/ATen.h>
#include <torch/optim.h>

#include <algorithm>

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
  return {[&value] { return at::scalar_tensor(value, c10::CppTypeToScalarType<Number>::value); },
          [&value, name](const at::Tensor& saved) { value = number_in<Number>(saved, name); }};
}

/// A stock optimiser's state of one parameter, which does not exist before the first step.
template <typename ParamState>
struct OptimizerFields {
  State& state;
  optim::Optimizer& optimizer;
  const Parameter& parameter;
  std::string prefix;

  template <typename Get, typename Set>
  void add(const std::string& field, std::optional<Parameter> like, const Get& get, const Set& set) const {
    void* const key = parameter.local().unsafeGetTensorImpl();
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

State& State::add(const Parameters& parameters) {
  for (const Parameter& parameter : parameters) {
    add(parameter.name(), {.get = [parameter] { return parameter.local(); }, .like = parameter});
  }
  return *this;
}

State& State::add(const Layers& layers) {
  for (const auto& [name, buffer] : detail::named_buffers(layers)) add(name, buffer);
  return add(parameters(layers));
}

State& State::add(const torch::nn::Module& module) {
  for (const auto& [name, buffer] : detail::named_buffers(module)) add(name, buffer);
  return add(parameters(module));
}

State& State::add(AdamW& optimizer, const std::string& prefix) {
  for (AdamW::Slot& slot : optimizer.slots()) {
    const std::string name = fmt::format("{}.{}.", prefix, slot.parameter.name());
    for (const auto& [field, moment] : {std::pair("exp_avg", &slot.exp_avg), {"exp_avg_sq", &slot.exp_avg_sq}}) {
      add(name + field, {[own = moment] { return *own; }, [own = moment](at::Tensor saved) { *own = std::move(saved); },
                         slot.parameter});
    }
    add(name + "step", slot.steps);
  }
  return *this;
}

State& State::add(optim::Optimizer& optimizer, const Parameters& parameters, const std::string& prefix) {
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& tensor : group.params()) {
      const auto parameter =
          std::ranges::find_if(parameters, [&](const Parameter& one) { return one.local().is_same(tensor); });
      if (parameter == parameters.end()) {
        throw UsageError(
            "the optimiser has a tensor that is none of the parameters'; make it from their local_tensors");
      }
      add_stock_state(*this, optimizer, group.options(), *parameter, fmt::format("{}.{}.", prefix, parameter->name()));
    }
  }
  return *this;
}

State& State::add(const std::string& name, const at::Tensor& tensor) {
  return add(name, Entry{[tensor] { return tensor; }});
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
  return add(name, {[&value] { return at::from_blob(value.data(), {std::ssize(value)}, at::kByte); }, set});
}

}  // namespace braid
