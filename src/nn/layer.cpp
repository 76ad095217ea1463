#include <braid/nn/layer.h>

#include "autograd/forward_context.h"
#include "nn/layer_state.h"
#include "nn/new_tensors.h"
#include "nn/own_casts.h"
#include "nn/parameter_state.h"
#include "nn/residence.h"
#include "support/random.h"
#include "torch_internals/dispatch_modes.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

namespace braid {
namespace {

using detail::LayerState;

/// LibTorch's generator belongs to the process, so one thread at a time reseeds it.
std::recursive_mutex& generator_mutex() {
  static std::recursive_mutex mutex;
  return mutex;
}

uint64_t manual_seed() {
  const std::scoped_lock lock(generator_mutex());
  return at::globalContext().defaultGenerator(at::kCPU).current_seed();
}

detail::BuiltLayer with_names(const LayerState& layer, Layer::Body body) {
  const bool has_own_casts = body.forward.target<detail::WithOwnCasts>() != nullptr;
  return {.module = body.module ? std::move(body.module) : std::make_shared<torch::nn::Module>(),
          .forward = std::move(body.forward),
          .prefix = body.global_names ? "" : layer.whole.value_or(layer.name),
          .has_own_casts = has_own_casts};
}

/// Lists the module's parameters again. A parameter that was listed before keeps its name.
void list_parameters(LayerState& layer) {
  std::unordered_map<detail::TensorId, Parameter> known;
  for (const Parameter& parameter : layer.parameters) known.emplace(detail::id_of(parameter.tensor()), parameter);
  layer.parameters = parameters(*layer.built.module, layer.built.prefix);
  for (Parameter& parameter : layer.parameters) {
    if (const auto found = known.find(detail::id_of(parameter.tensor())); found != known.end())
      parameter = found->second;
  }
}

void check_usable(const Parameter& parameter) {
  if (detail::state_of(parameter).residence == detail::Residence::Elsewhere) {
    throw UsageError("{}", detail::hidden_message(parameter));
  }
  if (!parameter.has_value()) {
    throw UsageError(
        "parameter '{}' has no value yet; call braid::initialize on the parameters, or Parameter::assign on this one",
        parameter.name());
  }
}

void take_loss_term(const Layer& layer, Tensors& outputs, NamedTensors& named) {
  if (outputs.empty() || !outputs.back().defined() || outputs.back().numel() != 1) {
    throw UsageError("layer '{}' adds to the loss, so its last output must be one number; take its mean or its sum",
                     layer.name());
  }
  const at::Tensor term = outputs.back().reshape({});
  outputs.pop_back();
  at::Tensor& sum = named[kAddedLoss];
  sum = sum.defined() ? sum + term : term;
}

}  // namespace

detail::LayerState& detail::state_of(const Layer& layer) { return *layer.state_; }

detail::BuiltLayer LayerState::build_copy() const {
  const std::scoped_lock lock(generator_mutex());
  at::Generator generator = at::globalContext().defaultGenerator(at::kCPU);
  const auto restore =
      c10::make_scope_exit([&generator, state = generator.get_state()] { generator.set_state(state); });
  generator.set_current_seed(random_key(seed.value_or(manual_seed()), name));

  const NewTensors new_tensors;
  BuiltLayer copy = with_names(*this, build());
  copy.deferred = true;
  copy.captured = braid::parameters(*copy.module, copy.prefix);
  std::erase_if(copy.captured, [&](const Parameter& parameter) { return new_tensors.contains(parameter.tensor()); });
  // `register_parameter` thaws a tied weight that LoRA has frozen in another layer.
  for (const Parameter& parameter : copy.captured) {
    if (state_of(parameter).frozen_in) parameter.tensor().requires_grad_(false);
  }
  return copy;
}

void detail::listen(const Layer& layer, std::shared_ptr<StepHooks> hooks) {
  state_of(layer).listeners.push_back(std::move(hooks));
}

std::optional<Group> detail::runs_only_on_others(const Layer& layer) {
  const LayerState& state = state_of(layer);
  if (layer.is_built() || !std::ranges::all_of(state.local_pipelines, &std::weak_ptr<const Group>::expired)) return {};
  for (const auto& pipeline : state.remote_pipelines) {
    if (const auto group = pipeline.lock()) return *group;
  }
  return {};
}

Layers detail::without_remote_layers(Layers layers) {
  std::erase_if(layers, [](const Layer& layer) { return runs_only_on_others(layer).has_value(); });
  return layers;
}

Layer::Layer(std::string name, Body body) : Layer(deferred(std::move(name), nullptr)) {
  state_->built = with_names(*state_, std::move(body));
  list_parameters(*state_);
}

Layer Layer::deferred(std::string name, std::function<Body()> build) {
  auto state = std::make_shared<LayerState>();
  state->name = std::move(name);
  state->build = std::move(build);
  return Layer(std::move(state));
}

LayerState& Layer::built() const {
  if (is_built()) return *state_;
  state_->built = state_->build_copy();
  state_->build = nullptr;
  state_->parts.clear();
  list_parameters(*state_);
  for (auto& transform : std::exchange(state_->when_built, {})) Layer(state_).when_built(std::move(transform));
  return *state_;
}

void Layer::when_built(std::function<void(Layer&)> transform) {
  if (is_built()) {
    transform(*this);
    list_parameters(*state_);
    return;
  }
  if (!state_->seed) state_->seed = manual_seed();
  state_->parts.clear();  // They would miss the transformation.
  state_->when_built.push_back(std::move(transform));
}

void Layer::wrap(std::function<Forward(Forward)> transform) {
  if (is_built()) {
    state_->built.forward = transform(state_->built.forward);
  } else {
    when_built([transform = std::move(transform)](Layer& layer) { layer.wrap(transform); });
  }
}

const std::string& Layer::name() const { return state_->name; }
bool Layer::is_built() const { return !state_->build; }
double Layer::cost() const { return state_->cost; }
const std::vector<std::string>& Layer::reads() const { return state_->reads; }
const std::vector<std::string>& Layer::writes() const { return state_->writes; }
bool Layer::adds_loss() const { return state_->adds_loss; }
torch::nn::Module& Layer::module() const { return *built().built.module; }
std::string Layer::prefix() const { return built().built.prefix; }
const Parameters& Layer::parameters() const { return built().parameters; }

Layer& Layer::set_cost(double cost) {
  if (!std::isfinite(cost) || cost < 0)
    throw UsageError("the cost of layer '{}' must be a finite 0 or more, but is {}", name(), cost);
  state_->cost = cost;
  return *this;
}

const Layers& Layer::parts() const { return state_->parts; }
bool Layer::is_part() const { return state_->whole.has_value(); }

Layer& Layer::set_parts(Layers parts) {
  const auto is_deferred = [](const Layer& part) { return part.state_->build != nullptr; };
  if (parts.empty() || parts.front().name() != name() || !std::ranges::all_of(parts, is_deferred)) {
    throw UsageError("the parts of layer '{}' must be deferred layers, of which the first has its name", name());
  }
  for (const Layer& part : parts) part.state_->whole = name();
  state_->parts = std::move(parts);
  return *this;
}

Layer& Layer::read(std::string value) {
  state_->reads.push_back(std::move(value));
  return *this;
}

Layer& Layer::read_optional(std::string value) {
  state_->optional_reads.insert(value);
  return read(std::move(value));
}

Layer& Layer::write(std::string value) {
  state_->writes.push_back(std::move(value));
  return *this;
}

Layer& Layer::add_loss() {
  state_->adds_loss = true;
  return *this;
}

Tensors Layer::operator()(Tensors inputs) const {
  const LayerState& state = built();
  if (!detail::tracing()) std::ranges::for_each(state.parameters, check_usable);
  const detail::ForwardScope scope;
  for (const auto& listener : state.listeners) listener->begin_forward(inputs);
  Tensors outputs = state.built.forward(std::move(inputs));
  for (const auto& listener : state.listeners) listener->end_forward(outputs);
  return outputs;
}

Tensors forward(const Layers& layers, Tensors inputs, NamedTensors& named) {
  const detail::ForwardScope scope;
  for (const Layer& layer : layers) {
    for (const std::string& value : layer.reads()) {
      const auto found = named.find(value);
      if (found == named.end() && !detail::state_of(layer).optional_reads.contains(value)) {
        throw UsageError("layer '{}' reads '{}', which no earlier layer writes; pass it as a named input", layer.name(),
                         value);
      }
      inputs.push_back(found == named.end() ? at::Tensor() : found->second);
    }
    inputs = layer(std::move(inputs));
    if (layer.adds_loss()) take_loss_term(layer, inputs, named);

    const auto& writes = layer.writes();
    if (inputs.size() < writes.size()) {
      throw UsageError("layer '{}' writes {} named values, but returned only {} tensors", layer.name(), writes.size(),
                       inputs.size());
    }
    const size_t passed = inputs.size() - writes.size();
    for (size_t i = 0; i < writes.size(); ++i) named[writes[i]] = std::move(inputs[passed + i]);
    inputs.resize(passed);
  }
  return inputs;
}

Tensors forward(const Layers& layers, Tensors inputs, NamedTensors&& named) {
  Tensors outputs = forward(layers, std::move(inputs), named);
  if (named.contains(kAddedLoss)) outputs.push_back(named[kAddedLoss]);
  return outputs;
}

Parameters parameters(const Layers& layers) {
  Parameters all;
  std::unordered_set<detail::TensorId> seen;
  for (const Layer& layer : layers) {
    for (const Parameter& parameter : layer.parameters()) {
      if (seen.insert(detail::id_of(parameter.tensor())).second) all.push_back(parameter);
    }
  }
  return all;
}

}  // namespace braid
