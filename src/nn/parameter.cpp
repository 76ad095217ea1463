#include <braid/error.h>
#include <braid/nn/parameter.h>

#include "nn/init.h"
#include "nn/parameter_state.h"
#include "nn/residence.h"
#include "support/random.h"
#include "torch_internals/dispatch_modes.h"
#include "torch_internals/tensor.h"

#include <fmt/ranges.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <array>
#include <unordered_set>

namespace braid {

Parameter::Parameter(at::Tensor tensor) : tensor_(std::move(tensor)) {
  if (!tensor_.defined()) throw UsageError("an undefined tensor cannot be a parameter");
  auto& listener = detail::gradient_listener(tensor_);
  if (!listener) listener = std::make_unique<detail::ParameterState>();
  state_ = detail::find_state(tensor_);
  if (state_ == nullptr) throw UsageError("a tensor with a post-accumulate-grad hook cannot be a braid parameter");
}

Parameter::Parameter(at::IntArrayRef shape, const Init& init) : Parameter(torch::empty(shape)) {
  if (!(init.std >= 0 && init.cut >= 0)) {
    throw UsageError("an Init needs std and cut of 0 or more, but has {} and {}", init.std, init.cut);
  }
  state_->init = init;
  state_->has_value = false;
}

const std::string& Parameter::name() const { return state_->explicit_name.empty() ? name_ : state_->explicit_name; }
at::IntArrayRef Parameter::shape() const { return state_->shape ? *state_->shape : tensor_.sizes(); }
const at::Tensor& Parameter::local() const { return state_->local.defined() ? state_->local : tensor_; }
const std::vector<Placement>& Parameter::placements() const { return state_->placements; }
bool Parameter::has_value() const { return state_->has_value; }

at::IntArrayRef Parameter::offsets() const {
  static constexpr std::array<int64_t, 64> kZeros{};  // As many as a tensor can have dimensions.
  return state_->shape ? state_->offsets : at::IntArrayRef(kZeros).slice(0, tensor_.dim());
}

at::Tensor Parameter::box_in(const at::Tensor& whole) const {
  // A scalar is sharded as one row, which all ranks but one lack.
  at::Tensor box = whole.dim() < local().dim() ? whole.view({1}).narrow(0, 0, 0) : whole;
  for (int64_t dim = 0; dim < whole.dim(); ++dim) box = box.narrow(dim, offsets()[dim], local().size(dim));
  return box;
}

void Parameter::set_name(std::string name) const { state_->explicit_name = std::move(name); }

bool Parameter::is_primary(const Group& world) const {
  for (const Placement& on : placements()) {
    for (int lower = 0; !on.sharded && lower < on.group.rank(); ++lower) {
      if (world.includes(on.group, lower)) return false;
    }
  }
  return true;
}

void Parameter::initialize(uint64_t seed) const {
  if (!state_->init) return;
  fill([&](const at::Tensor& box) {
    detail::fill_box(box, offsets(), shape(), *state_->init, detail::random_key(seed, name()));
  });
}

void Parameter::assign(const at::Tensor& whole) const {
  if (whole.sizes() != shape()) {
    throw UsageError("parameter '{}' has shape {}, but was given a tensor of shape {}", name(), shape().vec(),
                     whole.sizes().vec());
  }
  fill([&](const at::Tensor& box) { box.copy_(box_in(whole)); });
}

void Parameter::fill(const std::function<void(const at::Tensor&)>& write) const {
  const at::NoGradGuard no_grad;
  detail::reveal(*this);
  write(local());
  state_->has_value = true;
  if (state_->on_fill) state_->on_fill();
}

at::Tensor Parameter::gather(const at::Tensor& box) const {
  const at::NoGradGuard no_grad;
  at::Tensor whole = at::zeros(shape(), (box.defined() ? box : local()).options().layout(at::kStrided));
  if (box.defined() && std::ranges::none_of(placements(), &Placement::repeated)) box_in(whole).copy_(box.to_dense());
  for (const Placement& on : placements()) {
    if (on.sharded) on.group.all_reduce(whole).wait();
  }
  return whole;
}

Parameters parameters(const torch::nn::Module& module, const std::string& prefix) {
  Parameters all;
  std::unordered_set<detail::TensorId> seen;
  for (const auto& item : module.named_parameters()) {
    if (!seen.insert(detail::id_of(item.value())).second) continue;
    all.emplace_back(item.value(), detail::qualified_name(prefix, item.key()));
  }
  return all;
}

Tensors local_tensors(const Parameters& parameters) {
  Tensors tensors;
  tensors.reserve(parameters.size());
  for (const Parameter& parameter : parameters) tensors.push_back(parameter.local());
  return tensors;
}

Parameters trainable(Parameters parameters) {
  std::erase_if(parameters, [](const Parameter& parameter) { return !parameter.local().requires_grad(); });
  return parameters;
}

void initialize(const Parameters& parameters, uint64_t seed) {
  for (const Parameter& parameter : parameters) parameter.initialize(seed);
}

namespace detail {

void ParameterState::operator()(const at::Tensor& /*tensor*/) {
  if (on_gradient) return on_gradient();
  if (token_axes.empty() || fully_sharded) return;
  throw UsageError(
      "the ranks of '{0}' hold different tokens, but nothing reduces their gradients; after parallelize, call "
      "fully_shard or DataParallel with a group that includes '{0}'",
      token_axes.front().name());
}

ParameterState& state_of(const Parameter& parameter) { return *parameter.state_; }

ParameterState* find_state(const at::Tensor& tensor) {
  return dynamic_cast<ParameterState*>(gradient_listener(tensor).get());
}

const Adapter* adapter_of(const at::Tensor& weight) {
  if (!weight.key_set().has(kMarkedTensorKey)) return nullptr;
  const ParameterState* const state = find_state(weight);
  return state != nullptr && state->adapter ? &*state->adapter : nullptr;
}

void keep_box(const Parameter& parameter, const at::Tensor& local, int64_t dim, int64_t start) {
  ParameterState& state = state_of(parameter);
  state.offsets = parameter.offsets().vec();
  state.shape = parameter.shape().vec();
  if (!state.offsets.empty()) state.offsets.at(dim) += start;
  state.local = local.is_same(parameter.tensor()) ? at::Tensor() : local;
  state.trains = local.requires_grad();
}

void add_placement(const Parameter& parameter, Placement placement) {
  state_of(parameter).placements.push_back(std::move(placement));
}

void remove_placement(const Parameter& parameter, const Group& group) {
  std::vector<Placement>& placements = state_of(parameter).placements;
  const auto found = std::ranges::find(placements.rbegin(), placements.rend(), group, &Placement::group);
  if (found != placements.rend()) placements.erase(std::next(found).base());
}

bool follow_freezing(const Parameter& parameter) {
  bool& trains = state_of(parameter).trains;
  if (parameter.tensor().requires_grad() == trains && parameter.local().requires_grad() == trains) return trains;
  trains = !trains;
  parameter.tensor().requires_grad_(trains);
  parameter.local().requires_grad_(trains);
  return trains;
}

void refuse_gradient_with_graph(const Parameter& parameter) {
  throw UsageError(
      "the gradient of '{}' has a graph, which a reduction or a cast would cut; for second derivatives call "
      "torch::autograd::grad instead of backward with create_graph",
      parameter.name());
}

at::ScalarType gradient_dtype(const Parameter& parameter) {
  return state_of(parameter).precision.exact_terms > 0 ? at::kDouble : parameter.local().scalar_type();
}

std::string qualified_name(const std::string& prefix, const std::string& name) {
  return prefix.empty() || name.empty() ? prefix + name : prefix + "." + name;
}

}  // namespace detail
}  // namespace braid
