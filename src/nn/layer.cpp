#include <braid/nn/layer.h>

#include "nn/tracing.h"
#include "support/random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <unordered_set>

namespace braid {
namespace {

Layer::Body build_seeded(const std::string& name, const std::function<Layer::Body()>& build) {
  static std::recursive_mutex one_at_a_time;  // The generator belongs to the process.
  const std::scoped_lock lock(one_at_a_time);

  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const auto restore =
      c10::make_scope_exit([&generator, state = generator.get_state()] { generator.set_state(state); });
  generator.set_current_seed(detail::random_key(generator.current_seed(), name));
  return build();
}

}  // namespace

struct Layer::State {
  std::string name;
  std::function<Body()> build;  // Empty once it has run.
  std::vector<std::function<void(const Layer&)>> waiting;
  double cost = 1;
  Layers parts;
  std::optional<std::string> whole;  // The name of the layer that this is a part of.
  std::vector<std::string> reads;
  std::vector<std::string> writes;

  std::shared_ptr<torch::nn::Module> module;
  Forward forward;
  std::string prefix;
  Parameters parameters;
  std::vector<std::shared_ptr<detail::StepHooks>> listeners;

  void adopt(Body body) {
    module = body.module ? std::move(body.module) : std::make_shared<torch::nn::Module>();
    forward = std::move(body.forward);
    prefix = body.global_names ? "" : whole.value_or(name);
    parameters = braid::parameters(*module, prefix);
    build = nullptr;
    parts.clear();
  }
};

Layer::Layer(std::string name, Body body) : Layer(deferred(std::move(name), nullptr)) {
  state_->adopt(std::move(body));
}

Layer Layer::deferred(std::string name, std::function<Body()> build) {
  return Layer(std::make_shared<State>(State{.name = std::move(name), .build = std::move(build)}));
}

Layer::State& Layer::built() const {
  if (state_->build) {
    state_->adopt(build_seeded(state_->name, state_->build));
    for (const auto& transform : std::exchange(state_->waiting, {})) transform(*this);
  }
  return *state_;
}

void Layer::when_built(std::function<void(const Layer&)> transform) const {
  if (!state_->build) return transform(*this);
  state_->parts.clear();  // They would miss the transformation.
  state_->waiting.push_back(std::move(transform));
}

const std::string& Layer::name() const { return state_->name; }
bool Layer::is_built() const { return !state_->build; }
double Layer::cost() const { return state_->cost; }
const std::vector<std::string>& Layer::reads() const { return state_->reads; }
const std::vector<std::string>& Layer::writes() const { return state_->writes; }
torch::nn::Module& Layer::module() const { return *built().module; }
std::string Layer::prefix() const { return built().prefix; }
const Parameters& Layer::parameters() const { return built().parameters; }
const std::vector<std::shared_ptr<detail::StepHooks>>& Layer::listeners() const { return state_->listeners; }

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

Layer& Layer::write(std::string value) {
  state_->writes.push_back(std::move(value));
  return *this;
}

Tensors Layer::operator()(Tensors inputs) const {
  const State& state = built();
  for (const Parameter& parameter : state.parameters) {
    if (!parameter.has_value() && !detail::tracing()) {
      throw UsageError("parameter '{}' has no value yet; call braid::initialize on the parameters, or assign to it",
                       parameter.name());
    }
  }
  for (const auto& listener : state.listeners) listener->begin_forward(inputs);
  Tensors outputs = state.forward(std::move(inputs));
  for (const auto& listener : state.listeners) listener->end_forward(outputs);
  return outputs;
}

void Layer::wrap(const std::function<Forward(Forward)>& transform) const {
  State& state = built();
  state.forward = transform(state.forward);
}

void Layer::listen(std::shared_ptr<detail::StepHooks> hooks) const { state_->listeners.push_back(std::move(hooks)); }

Tensors forward(const Layers& layers, Tensors inputs, NamedTensors& named) {
  for (const Layer& layer : layers) {
    for (const std::string& value : layer.reads()) {
      const auto found = named.find(value);
      if (found == named.end()) {
        throw UsageError("layer '{}' reads '{}', which no earlier layer writes; pass it as a named input", layer.name(),
                         value);
      }
      inputs.push_back(found->second);
    }
    inputs = layer(std::move(inputs));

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

Tensors forward(const Layers& layers, Tensors inputs) {
  NamedTensors named;
  return forward(layers, std::move(inputs), named);
}

Parameters parameters(const Layers& layers) {
  Parameters all;
  std::unordered_set<const at::TensorImpl*> seen;
  for (const Layer& layer : layers) {
    for (const Parameter& parameter : layer.parameters()) {
      if (seen.insert(parameter.tensor().unsafeGetTensorImpl()).second) all.push_back(parameter);
    }
  }
  return all;
}

}  // namespace braid
