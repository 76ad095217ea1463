// A parameter with a `Precision` is two tensors: the master weight, which the optimiser updates, and the working copy,
// which the module computes with. A layer refreshes its working copies before it runs, and the gradient of each use of
// a working copy is diverted into the master's gradient. Outside the layer's forward and backward a working copy may be
// out of date, so reading it throws. FSDP takes these jobs over: it gathers the working copy from the masters' shards,
// and reduces the gradients.

#include "autograd/backward_end.h"
#include "gpu/copy.h"
#include "nn/layer_state.h"
#include "nn/master_gradients.h"
#include "nn/master_weights.h"
#include "nn/mixed_dtypes.h"
#include "nn/parameter_state.h"
#include "nn/stock_calls.h"
#include "torch_internals/autograd.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <unordered_map>

namespace braid {
namespace detail {
namespace {

void add_working_user(const Parameter& parameter, int change) {
  ParameterState& state = state_of(parameter);
  if (!state.working_storage || state.fully_sharded) return;
  state.working_users += change;
  set_storage(parameter.tensor(),
              state.working_users > 0 ? state.working_storage : working_placeholder(parameter).storage());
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
  tensor.mutable_grad() = working_placeholder(parameter);
  add_working_user(parameter, 0);
}

/// The master weights of one layer.
class MasterWeights : public StepHooks, public std::enable_shared_from_this<MasterWeights> {
 public:
  MasterWeights(const Layer& layer, const Precision& precision, std::shared_ptr<Parameters> model)
      : compute_dtype_(precision.compute_dtype),
        casts_inputs_(compute_dtype_ && !state_of(layer).built.has_own_casts),
        model_(std::move(model)) {
    for (const Parameter& parameter : layer.parameters()) {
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
      if (casts_inputs_ && input.defined() && input.is_floating_point()) input = input.to(*compute_dtype_);
    }
    const uint64_t first_node = next_sequence_number();
    std::optional<MixedDtypesScope> mixed;
    if (compute_dtype_) mixed.emplace(*compute_dtype_);
    Tensors outputs = inner(std::move(inputs));
    divert_gradients(parameters_, outputs, first_node);
    for (const at::Tensor& output : outputs) {
      if (!output.defined() || !output.grad_fn()) continue;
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
      if (!weights->in_schedule_) {
        weights->hold(weights->in_backward_, true);
        weights->backward_end_.request();
      }
      return at::GradMode::is_enabled() ? weights->prepare_second_derivative(gradients) : gradients;
    }

    std::shared_ptr<MasterWeights> weights;
  };

  /// Passes gradients on unchanged, and keeps the working copies readable for as long as its graph lives.
  struct WorkingHold : Node {
    explicit WorkingHold(std::shared_ptr<MasterWeights> owner) : weights(std::move(owner)) { weights->add_users(1); }
    ~WorkingHold() override { weights->add_users(-1); }

    Tensors apply(Tensors&& gradients) override { return std::move(gradients); }

    std::shared_ptr<MasterWeights> weights;
  };

  // Under `create_graph`, the layer's backward records more uses of the working copies. A later backward runs those
  // without coming to the layer's outputs first, or at all.
  Tensors prepare_second_derivative(Tensors gradients) {
    for (const auto& [id, parameter] : parameters_) collect_at_leaf(parameter);
    const auto node = make_node<WorkingHold>(shared_from_this());
    for (const at::Tensor& gradient : gradients) {
      if (gradient.defined()) node->add_next_edge(gradient_edge(gradient));
    }
    for (at::Tensor& gradient : gradients) {
      if (gradient.defined()) set_history(gradient = gradient.detach(), node);
    }
    return gradients;
  }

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

  std::unordered_map<TensorId, Parameter> parameters_;
  std::optional<at::ScalarType> compute_dtype_;
  bool casts_inputs_;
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
  const auto weights = std::make_shared<MasterWeights>(layer, precision, model);
  listen(layer, weights);
  layer.wrap(
      [weights](Layer::Forward inner) { return std::bind_front(&MasterWeights::forward, weights, std::move(inner)); });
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
