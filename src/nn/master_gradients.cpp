#include "nn/master_gradients.h"

#include "autograd/gradient_sink.h"
#include "nn/exact_sums.h"
#include "nn/parameter_state.h"
#include "nn/stock_calls.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <unordered_set>

namespace braid::detail {
namespace {

/// Whether a product can add to a float32 gradient from factors of the working copy's dtype.
bool products_add_in_place(const Parameter& parameter) {
  return at::isReducedFloatingType(parameter.tensor().scalar_type()) && gradient_dtype(parameter) == at::kFloat;
}

/// FSDP collects the gradients by itself, unless they are exact or are added in place.
bool is_diverted(const Parameter& parameter) {
  const ParameterState& state = state_of(parameter);
  return !state.fully_sharded || state.precision.exact_terms > 0 || products_add_in_place(parameter);
}

at::Tensor& gradient_sum(const Parameter& parameter) {
  ParameterState& state = state_of(parameter);
  return state.fully_sharded ? state.unsharded_gradient : parameter.local().mutable_grad();
}

void notify_listener(const Parameter& parameter) { state_of(parameter)(parameter.tensor()); }

/// Adds a node's one gradient, if it has any, to the sum. Returns what the node has left.
Tensors take_gradient(const Parameter& parameter, const Tensors& gradients) {
  if (gradients[0].defined()) {
    if (gradients[0].requires_grad()) refuse_gradient_with_graph(parameter);
    follow_zero_grad(parameter);
    add_gradient(parameter, gradients[0]);
    notify_listener(parameter);
  }
  return Tensors(1);
}

/// Takes the gradient that has reached a working copy's leaf, after the tensor's hooks have run.
struct LeafCollector : NodePreHook {
  explicit LeafCollector(Parameter parameter) : parameter(std::move(parameter)) {}

  static void attach_once(Node& leaf, const Parameter& parameter) {
    const auto collects = [](const auto& hook) { return dynamic_cast<LeafCollector*>(hook.get()) != nullptr; };
    if (std::ranges::none_of(leaf.pre_hooks(), collects)) leaf.add_pre_hook(std::make_unique<LeafCollector>(parameter));
  }

  Tensors operator()(const Tensors& gradients) override { return take_gradient(parameter, gradients); }

  Parameter parameter;
};

/// Takes the gradient of one use of a working copy, unless a hook or an `autograd::grad` call has to see it at the
/// leaf.
class MasterSink : public GradientSink {
 public:
  MasterSink(const Edge& leaf, Parameter parameter) : GradientSink(leaf), parameter_(std::move(parameter)) {}

  bool adds_in_place() const override { return products_add_in_place(parameter_) && !is_watched(); }

  bool try_add(Adder add) override {
    follow_zero_grad(parameter_);
    at::Tensor& sum = gradient_sum(parameter_);
    const bool fits = sum.defined()
                          ? sum.layout() == at::kStrided && sum.scalar_type() == at::kFloat && sum.is_contiguous()
                          : parameter_.local().is_contiguous();
    if (!fits) return false;
    sum = add(sum.defined() ? sum : state_of(parameter_).first_total(), at::kFloat);
    bump_version(sum);
    has_added_ = true;
    return true;
  }

 private:
  bool is_watched() const { return !only_accumulates(*this, 0); }

  Tensors apply(Tensors&& gradients) override {
    if (std::exchange(has_added_, false) && !gradients[0].defined()) notify_listener(parameter_);
    if (!is_watched()) return take_gradient(parameter_, gradients);
    LeafCollector::attach_once(*next_edge(0).function, parameter_);
    return std::move(gradients);
  }

  Parameter parameter_;
  bool has_added_ = false;
};

}  // namespace

at::Tensor working_placeholder(const Parameter& parameter) {
  return throwing_placeholder(
      parameter.tensor(),
      fmt::format("parameter '{}' has a master weight; call its module through the braid::Layer, give "
                  "the optimiser braid::local_tensors of the parameters, and copy its value into a "
                  "plain module with braid::gather_model",
                  parameter.name()));
}

void follow_zero_grad(const Parameter& parameter) {
  if (parameter.tensor().grad().defined() || state_of(parameter).fully_sharded) return;
  parameter.local().mutable_grad().reset();
  parameter.tensor().mutable_grad() = working_placeholder(parameter);
}

void add_gradient(const Parameter& parameter, const at::Tensor& term) {
  ParameterState& state = state_of(parameter);
  at::Tensor& sum = gradient_sum(parameter);
  if (state.precision.exact_terms > 0) return add_exactly(sum, term, state.precision.exact_terms, parameter.name());
  if (sum.defined()) {
    sum.add_(term.to_dense());
    return;
  }
  // FSDP's term is the module's own `.grad`. A diverted term may still be in use as another gradient.
  const at::ScalarType dtype = gradient_dtype(parameter);
  sum = state.fully_sharded ? term.to_dense().to(at::promote_types(dtype, at::kFloat))
                            : at::empty_like(parameter.local()).copy_(term.to_dense());
}

void collect_at_leaf(const Parameter& parameter) {
  const NodePtr leaf = accumulator_of(parameter.tensor());
  if (leaf && is_diverted(parameter)) LeafCollector::attach_once(*leaf, parameter);
}

void divert_gradients(const std::unordered_map<TensorId, Parameter>& parameters, const Tensors& outputs,
                      uint64_t first_node) {
  std::vector<Node*> pending;
  std::unordered_set<const Node*> seen;
  const auto discover = [&](Node* node) {
    const bool is_new = node != nullptr && node->sequence_nr() >= first_node && node->sequence_nr() != UINT64_MAX;
    if (is_new && seen.insert(node).second) pending.push_back(node);
  };
  for (const at::Tensor& output : outputs) discover(output.defined() ? output.grad_fn().get() : nullptr);
  while (!pending.empty()) {
    Node* const node = pending.back();
    pending.pop_back();
    for (Edge& edge : node->next_edges()) {
      discover(edge.function.get());
      const at::Tensor* const leaf = leaf_of(edge.function.get());
      const auto found = leaf == nullptr ? parameters.end() : parameters.find(id_of(*leaf));
      if (found == parameters.end() || !is_diverted(found->second)) continue;
      const auto sink = make_node<MasterSink>(edge, found->second);
      edge = {sink, sink->add_input_metadata(*leaf)};
    }
  }
}

}  // namespace braid::detail
