// A parameter with a `Precision` is two tensors: the master weight, which the optimiser updates, and the working copy,
// which the module computes with. A layer refreshes its working copies before it runs, and the gradient of each use of
// a working copy is diverted into the master's gradient. Outside the layer's forward and backward a working copy may be
// out of date, so reading it throws. FSDP takes these jobs over: it gathers the working copy from the masters' shards,
// and reduces the gradients.

#include "autograd/backward_end.h"
#include "autograd/gradient_sink.h"
#include "gpu/copy.h"
#include "nn/exact_sums.h"
#include "nn/layer_state.h"
#include "nn/master_weights.h"
#include "nn/parameter_state.h"
#include "nn/stock_calls.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <unordered_set>

namespace braid {
namespace detail {
namespace {

/// The working copy has this as its gradient, so that an optimiser that was given the module's parameters throws. A
/// `zero_grad` on the module removes it, which is how that call is noticed.
at::Tensor placeholder_for(const Parameter& parameter) {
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
  parameter.tensor().mutable_grad() = placeholder_for(parameter);
}

void add_working_user(const Parameter& parameter, int change) {
  ParameterState& state = state_of(parameter);
  if (!state.working_storage || state.fully_sharded) return;
  state.working_users += change;
  set_storage(parameter.tensor(),
              state.working_users > 0 ? state.working_storage : placeholder_for(parameter).storage());
}

void make_master_weight(const Parameter& parameter, const Precision& precision) {
  const at::Tensor& tensor = parameter.tensor();
  ParameterState& state = state_of(parameter);
  const at::ScalarType dtype = precision.compute_dtype.value_or(tensor.scalar_type());
  if (state.precision == precision || !tensor.is_floating_point()) return;
  if (state.frozen_in && !tensor.requires_grad() && dtype == tensor.scalar_type()) return;
  if (state.frozen_in && !tensor.requires_grad() && !state.local.defined()) {
    tensor.set_data(parameter.has_value() ? tensor.variable_data().to(dtype) : at::empty_like(tensor, dtype));
    return;
  }
  if (state.local.defined() || state.on_gradient) {
    throw UsageError(
        "parameter '{}' is data parallel, or has another precision; set one precision, before data "
        "parallelism",
        parameter.name());
  }
  if (dtype == tensor.scalar_type() && precision.exact_terms == 0) return;
  const at::Tensor master = tensor.variable_data().requires_grad_(tensor.requires_grad());
  share_version(master, tensor);
  if (dtype != tensor.scalar_type()) {
    tensor.set_data(at::empty_like(master, dtype));
    state.working_storage = tensor.storage();
  }
  keep_box(parameter, master);
  state.precision = precision;
  tensor.mutable_grad() = placeholder_for(parameter);
  add_working_user(parameter, 0);
}

/// Whether a product can add to a float32 gradient from factors of the working copy's dtype.
bool products_add_in_place(const Parameter& parameter) {
  return at::isReducedFloatingType(parameter.tensor().scalar_type()) && gradient_dtype(parameter) == at::kFloat;
}

at::Tensor& gradient_sum(const Parameter& parameter) {
  ParameterState& state = state_of(parameter);
  return state.fully_sharded ? state.unsharded_gradient : parameter.local().mutable_grad();
}

/// Takes the gradient of one use of a working copy to the master weight.
class MasterSink : public GradientSink {
 public:
  MasterSink(const Edge& leaf, Parameter parameter) : GradientSink(leaf), parameter_(std::move(parameter)) {}

  bool adds_in_place() const override { return products_add_in_place(parameter_); }

  bool try_add(Adder add) override {
    if (passes_gradients_on() && !only_accumulates(*this, 0)) return false;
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
  /// Whether the sink takes only what a product adds in place. FSDP collects the other gradients at the working copy,
  /// where hooks and `autograd::grad` see them.
  bool passes_gradients_on() const {
    const ParameterState& state = state_of(parameter_);
    return state.fully_sharded && state.precision.exact_terms == 0 && parameter_.tensor().is_cpu();
  }

  Tensors apply(Tensors&& gradients) override {
    if (passes_gradients_on()) return std::move(gradients);
    if (gradients[0].defined()) {
      follow_zero_grad(parameter_);
      add_gradient(parameter_, gradients[0]);
    }
    if (std::exchange(has_added_, false) || gradients[0].defined()) state_of(parameter_)(parameter_.tensor());
    return Tensors(1);
  }

  Parameter parameter_;
  bool has_added_ = false;
};

/// The master weights of one layer.
class MasterWeights : public StepHooks, public std::enable_shared_from_this<MasterWeights> {
 public:
  MasterWeights(const Parameters& parameters, const Precision& precision, std::shared_ptr<Parameters> model)
      : compute_dtype_(precision.compute_dtype), model_(std::move(model)) {
    for (const Parameter& parameter : parameters) {
      if (state_of(parameter).precision == precision) parameters_.emplace(id_of(parameter.tensor()), parameter);
    }
  }

  Tensors forward(const Layer::Forward& inner, Tensors inputs) {
    if (backward_end_.abandoned()) hold(in_backward_, false);
    add_users(1);
    const auto done = c10::make_scope_exit([this] { add_users(-1); });
    // An optimiser may write through `data()`, which counts no version. Only a schedule says that none has run.
    if (!std::exchange(fresh_, in_schedule_)) refresh();
    for (at::Tensor& input : inputs) {
      if (compute_dtype_ && input.defined() && input.is_floating_point()) input = input.to(*compute_dtype_);
    }
    const uint64_t first_node = next_sequence_number();
    Tensors outputs = inner(std::move(inputs));
    divert_gradients(outputs, first_node);
    for (const at::Tensor& output : outputs) {
      if (in_schedule_ || !output.defined() || !output.grad_fn()) continue;
      output.grad_fn()->add_pre_hook(std::make_unique<OutputHook>(shared_from_this()));
    }
    return outputs;
  }

  void begin_step() override { set_scheduled(true); }
  void end_step() override { set_scheduled(false); }

 private:
  /// Makes the working copies readable from the layer's backward to the end of the whole backward.
  struct OutputHook : NodePreHook {
    explicit OutputHook(std::shared_ptr<MasterWeights> weights) : weights(std::move(weights)) {}

    Tensors operator()(const Tensors& gradients) override {
      weights->hold(weights->in_backward_, true);
      weights->backward_end_.request();
      return gradients;
    }

    std::shared_ptr<MasterWeights> weights;
  };

  void add_users(int change) const {
    for (const auto& [id, parameter] : parameters_) add_working_user(parameter, change);
  }

  void hold(bool& reason, bool holds) const {
    if (std::exchange(reason, holds) != holds) add_users(holds ? 1 : -1);
  }

  void set_scheduled(bool scheduled) {
    hold(in_schedule_, scheduled);
    fresh_ = false;
  }

  void refresh() const {
    Tensors working_copies;
    Tensors masters;
    for (const auto& [id, parameter] : parameters_) {
      if (state_of(parameter).fully_sharded) continue;
      follow_freezing(parameter);
      // The `zero_grad` has reached layers that may not run now, too.
      if (!parameter.tensor().grad().defined()) std::ranges::for_each(*model_, follow_zero_grad);
      if (!state_of(parameter).working_storage) continue;
      working_copies.push_back(parameter.tensor().variable_data());
      masters.push_back(parameter.local().variable_data());
    }
    gpu::copy_all(working_copies, masters);
  }

  /// Puts a sink on each use of a parameter, among the nodes from `first_node` on. Autograd would add the uses of a
  /// tied weight to each other first, in the working copy's dtype.
  void divert_gradients(const Tensors& outputs, uint64_t first_node) const {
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
        const Parameter* const parameter = diverted(leaf_of(edge.function.get()));
        if (parameter == nullptr) continue;
        const auto sink = make_node<MasterSink>(edge, *parameter);
        edge = {sink, sink->add_input_metadata(parameter->tensor())};
      }
    }
  }

  /// The parameter that a leaf is, if its gradients are diverted. FSDP collects them by itself, unless they are exact
  /// or are added in place.
  const Parameter* diverted(const at::Tensor* leaf) const {
    const auto found = leaf == nullptr ? parameters_.end() : parameters_.find(id_of(*leaf));
    if (found == parameters_.end()) return nullptr;
    const ParameterState& state = state_of(found->second);
    const bool is_diverted =
        !state.fully_sharded || state.precision.exact_terms > 0 || products_add_in_place(found->second);
    return is_diverted ? &found->second : nullptr;
  }

  std::unordered_map<TensorId, Parameter> parameters_;
  std::optional<at::ScalarType> compute_dtype_;
  std::shared_ptr<Parameters> model_;  // The master weights of all layers that got their precision with this one.
  bool in_schedule_ = false;
  bool in_backward_ = false;
  bool fresh_ = false;  // Whether the working copies have been refreshed in the schedule's present step.
  BackwardEnd backward_end_{[this](bool /*intact*/) { hold(in_backward_, false); }};
};

}  // namespace

void check_precision(const Precision& precision) {
  if (precision.compute_dtype && !at::isFloatingType(*precision.compute_dtype)) {
    throw UsageError("compute_dtype must be a floating-point type such as at::kBFloat16, but is {}",
                     c10::toString(*precision.compute_dtype));
  }
  if (precision.exact_terms < 0) throw UsageError("exact_terms must be 0 or more, but is {}", precision.exact_terms);
}

void apply_precision(Layer& layer, const Parameters& parameters, const Precision& precision,
                     const std::shared_ptr<Parameters>& model) {
  if (precision == Precision()) return;
  for (const Parameter& parameter : parameters) {
    make_master_weight(parameter, precision);
    if (state_of(parameter).precision == precision) model->push_back(parameter);
  }
  const auto weights = std::make_shared<MasterWeights>(layer.parameters(), precision, model);
  listen(layer, weights);
  layer.wrap(
      [weights](Layer::Forward inner) { return std::bind_front(&MasterWeights::forward, weights, std::move(inner)); });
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

}  // namespace detail

void set_precision(const Layers& layers, const Precision& precision) {
  detail::check_precision(precision);
  if (precision == Precision()) return;
  const auto model = std::make_shared<Parameters>();
  for (Layer layer : layers) {
    layer.when_built([precision, model](Layer& built) {
      detail::apply_precision(built, built.parameters(), precision, model);
      detail::guard_serialization(built);
    });
  }
}

}  // namespace braid
