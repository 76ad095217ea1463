#include <braid/error.h>
#include <braid/nn/parameter.h>

#include "nn/init.h"
#include "support/random.h"

#include <fmt/ranges.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <unordered_set>

namespace braid {

// The state poses as a hook that does nothing: that is the one slot in which a tensor will own an object of ours, and
// only Python uses it otherwise.
struct Parameter::State : torch::autograd::PostAccumulateGradHook {
  void operator()(const at::Tensor& /*tensor*/) override {}

  std::string name;
  std::vector<int64_t> shape;
  std::vector<int64_t> offsets;
  at::Tensor local;  // Undefined while it is the module's tensor, which must not own itself.
  std::vector<Placement> placements;
  std::optional<Init> init;
  bool has_value = true;
};

Parameter::Parameter(at::Tensor tensor) : tensor_(std::move(tensor)) {
  if (!tensor_.defined()) throw UsageError("an undefined tensor cannot be a parameter");
  auto& slot = torch::autograd::impl::materialize_autograd_meta(tensor_)->post_acc_grad_hooks_;
  if (!slot) {
    auto state = std::make_unique<State>();
    state->shape = tensor_.sizes().vec();
    state->offsets.assign(tensor_.dim(), 0);
    slot = std::move(state);
  }
  state_ = dynamic_cast<State*>(slot.get());
  if (state_ == nullptr) throw UsageError("a tensor with a post-accumulate-grad hook cannot be a braid parameter");
}

Parameter::Parameter(at::IntArrayRef shape, const Init& init) : Parameter(torch::empty(shape)) {
  if (!(init.std >= 0 && init.cut >= 0)) {
    throw UsageError("an Init needs std and cut of 0 or more, but has {} and {}", init.std, init.cut);
  }
  state_->init = init;
  state_->has_value = false;
}

const std::string& Parameter::name() const { return state_->name; }
at::IntArrayRef Parameter::shape() const { return state_->shape; }
const at::Tensor& Parameter::local() const { return state_->local.defined() ? state_->local : tensor_; }
at::IntArrayRef Parameter::offsets() const { return state_->offsets; }
const std::vector<Placement>& Parameter::placements() const { return state_->placements; }
bool Parameter::has_value() const { return state_->has_value; }

at::Tensor Parameter::box_in(const at::Tensor& whole) const {
  // A scalar is sharded as one row, which all ranks but one lack.
  at::Tensor box = whole.dim() < local().dim() ? whole.view({1}).narrow(0, 0, 0) : whole;
  for (int64_t dim = 0; dim < whole.dim(); ++dim) box = box.narrow(dim, offsets()[dim], local().size(dim));
  return box;
}

void Parameter::set_name(std::string name) const {
  if (state_->name.empty()) state_->name = std::move(name);
}

bool Parameter::is_primary() const {
  return std::ranges::all_of(placements(), [](const Placement& on) { return on.sharded || on.group.rank() == 0; });
}

void Parameter::initialize(uint64_t seed) const {
  if (!state_->init) return;
  fill([&](const at::Tensor& box) {
    detail::fill_box(box, offsets(), shape(), *state_->init, detail::random_key(seed, name()));
  });
}

void Parameter::assign(const at::Tensor& whole) const {
  if (whole.sizes() != shape()) {
    throw UsageError("parameter '{}' has shape {}, but was given a tensor of shape {}", name(), state_->shape,
                     whole.sizes().vec());
  }
  fill([&](const at::Tensor& box) { box.copy_(box_in(whole)); });
}

void Parameter::fill(const std::function<void(const at::Tensor&)>& write) const {
  const at::NoGradGuard no_grad;
  write(local());
  state_->has_value = true;
}

at::Tensor Parameter::gather(const at::Tensor& box) const {
  const at::NoGradGuard no_grad;
  at::Tensor whole = at::zeros(shape(), (box.defined() ? box : local()).options());
  if (box.defined() && std::ranges::none_of(placements(), &Placement::repeated)) box_in(whole).copy_(box);
  for (const Placement& on : placements()) {
    if (on.sharded) on.group.all_reduce(whole).wait();
  }
  return whole;
}

void Parameter::place(Placement placement) const { state_->placements.push_back(std::move(placement)); }

void Parameter::keep(const at::Tensor& local, int64_t dim, int64_t start) const {
  state_->local = local.is_same(tensor_) ? at::Tensor() : local;
  if (!state_->offsets.empty()) state_->offsets.at(dim) += start;
}

Parameters parameters(const torch::nn::Module& module, const std::string& prefix) {
  Parameters all;
  std::unordered_set<const at::TensorImpl*> seen;
  for (const auto& item : module.named_parameters()) {
    if (!seen.insert(item.value().unsafeGetTensorImpl()).second) continue;
    all.emplace_back(item.value()).set_name(prefix.empty() ? item.key() : prefix + "." + item.key());
  }
  return all;
}

Tensors local_tensors(const Parameters& parameters) {
  Tensors tensors;
  tensors.reserve(parameters.size());
  for (const Parameter& parameter : parameters) tensors.push_back(parameter.local());
  return tensors;
}

void initialize(const Parameters& parameters, uint64_t seed) {
  for (const Parameter& parameter : parameters) parameter.initialize(seed);
}

}  // namespace braid
