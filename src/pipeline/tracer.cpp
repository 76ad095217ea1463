#include <braid/nn/sequence.h>
#include <braid/ops/ops.h>
#include <braid/pipeline/tracer.h>

#include "autograd/forward_context.h"
#include "autograd/opaque.h"
#include "comm/static_graph.h"
#include "nn/layer_state.h"
#include "nn/own_casts.h"
#include "pipeline/tracer/holders.h"
#include "pipeline/tracer/probe.h"
#include "pipeline/tracer/recorder.h"
#include "pipeline/tracer/replay.h"
#include "pipeline/tracer/signature.h"
#include "support/random.h"
#include "torch_internals/autograd.h"
#include "torch_internals/tensor.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

namespace braid {
namespace detail::tracer {
namespace {

/// Where the layers begin: at the submodules `names`, or at the markers if there are none.
struct CutPoints {
  std::vector<std::string> names;
  bool first_has_the_start = false;  ///< The first name makes no cut.
};

struct CutTrace {
  Trace trace;
  std::vector<Segment> segments;
  int64_t fingerprint = 0;
};

std::shared_ptr<TracedSource> source_of(Layer::Body model) {
  if (!model.module) throw UsageError("the tracer needs a module, and was given only a function");
  if (const auto* const sequence = dynamic_cast<const Sequence*>(model.module.get()))
    return std::make_shared<TracedSource>(TracedSource{sequence->layers()});
  model.global_names = true;
  const Layer whole("", std::move(model));
  state_of(whole).is_traced_model = true;
  return std::make_shared<TracedSource>(TracedSource{{whole}});
}

/// A model, and its traces at the shapes and in the modes that it has run in lately.
/// The first layer numbers the generations of those traces: one for each step, or outside a schedule for each call.
class TracedModel : public StepHooks {
 public:
  TracedModel(Layer::Body model, CutPoints points, const TraceOptions& options)
      : model_(std::move(model)), points_(std::move(points)), options_(options), source_(source_of(model_)) {
    modules_ = model_.module->modules();
    for (const Parameter& parameter : parameters(*model_.module)) {
      if (parameter.tensor().is_floating_point())
        dtypes_.emplace_back(parameter.tensor(), parameter.tensor().scalar_type());
    }
  }

  static Layers make_layers(const std::shared_ptr<TracedModel>& self, const Tensors& example_inputs) {
    const at::AutoGradMode as_in_training(true);
    const auto first = self->trace_for(Signature::of(example_inputs, std::nullopt), 0);
    std::vector<StateNames> used;
    for (const Segment& segment : first->segments) used.push_back(state_used(first->trace, segment));
    self->shares_ = with_unused_state(std::move(used), *self->model_.module);
    const auto holders = make_holders(self->model_.module, self->shares_);
    Layers layers;
    for (size_t i = 0; i < first->segments.size(); ++i) {
      Layer::Body body(holders[i], [self, i](Tensors inputs) { return self->run(i, std::move(inputs)); });
      body.global_names = true;
      // What crosses a cut keeps the dtype that it has in `forward`, which may be wider than the compute dtype.
      if (i > 0) body.forward = WithOwnCasts{std::move(body.forward)};
      layers.emplace_back(self->layer_name(i), std::move(body))
          .set_cost(estimate_cost(first->trace, first->segments[i]));
      state_of(layers.back()).source = self->source_;
    }
    listen(layers.front(), self);
    return layers;
  }

  void begin_step() override {
    scheduled_ = true;
    begin_generation();
  }
  void end_step() override { scheduled_ = false; }

 private:
  struct Cached {
    std::vector<int64_t> key;
    std::vector<bool> training;  ///< Whether each of `modules_` was.
    int64_t generation = 0;
    std::shared_ptr<const CutTrace> traced;
    Probe probe;  ///< Spares the next generation's trace from running the operators again.
  };

  void begin_generation() {
    if (options_.retrace) ++generation_;
  }

  std::string layer_name(size_t index) const {
    if (points_.first_has_the_start) return points_.names[index];
    return index == 0 || points_.names.empty() ? fmt::format("stage{}", index) : points_.names[index - 1];
  }

  Tensors run(size_t index, Tensors inputs) {
    Signature signature;
    if (index == 0) {
      const bool recomputing = detail::in_backward();
      if (!scheduled_ && !recomputing) begin_generation();
      signature = Signature::of(inputs, compute_dtype());
      signature.generation = generation_;
    } else {
      signature = Signature::decode(inputs.empty() ? at::Tensor() : inputs.back());
      inputs.pop_back();
    }
    const int64_t expected = std::exchange(signature.fingerprint, 0);
    const auto traced = trace_for(signature, index);
    if (index > 0 && expected != traced->fingerprint) {
      throw UsageError(
          "layer '{}' has another trace than the layers before it; build the same model on every rank, "
          "and call train or eval on all of them",
          layer_name(index));
    }
    Tensors outputs = replay(traced->trace, traced->segments[index], std::move(inputs));
    signature.fingerprint = traced->fingerprint;
    if (index + 1 < shares_.size()) outputs.push_back(at::tensor(signature.encode()));
    return outputs;
  }

  std::optional<at::ScalarType> compute_dtype() const {
    for (const auto& [tensor, dtype] : dtypes_) {
      if (tensor.scalar_type() != dtype) return tensor.scalar_type();
    }
    return std::nullopt;
  }

  // All that `forward` can be seen to depend on, but for its C++ values, its constants and the modes of its submodules.
  std::vector<int64_t> cache_key(Signature signature) const {
    signature.generation = 0;
    const auto modes = dispatch_modes();
    // LibTorch 2.11 excludes a further key during backward, which makes no other trace.
    const c10::DispatchKeySet telling =
        c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView;
    std::vector<int64_t> key = signature.encode();
    key.insert(key.end(),
               {static_cast<int64_t>(modes.included_.raw_repr()),
                static_cast<int64_t>((modes.excluded_ & telling).raw_repr()), at::GradMode::is_enabled() ? 1 : 0,
                ops::PlainScope::active() ? 1 : 0, model_.module->is_training() ? 1 : 0, source_->changes});
    return key;
  }

  std::shared_ptr<const CutTrace> trace_for(const Signature& signature, size_t layer) {
    constexpr size_t kTracesKept = 64;
    const std::scoped_lock lock(mutex_);
    std::vector<int64_t> key = cache_key(signature);
    // A layer goes on with the trace of the one that has just run before it. To look over the whole model for each
    // layer would take quadratic time.
    const bool follows = std::exchange(last_layer_, layer) + 1 == layer;
    const auto is_current = [&](const Cached& entry) {
      return entry.traced && entry.generation == signature.generation;
    };
    if (follows && !recent_.empty() && recent_.front().key == key && is_current(recent_.front())) {
      return recent_.front().traced;
    }

    std::vector<bool> training;
    for (const auto& module : modules_) training.push_back(module->is_training());
    const auto found = std::ranges::find_if(
        recent_, [&](const Cached& entry) { return entry.key == key && entry.training == training; });
    if (found != recent_.end()) {
      recent_.splice(recent_.begin(), recent_, found);
    } else {
      recent_.push_front({std::move(key), std::move(training)});
      if (recent_.size() > kTracesKept) recent_.pop_back();
    }

    Cached& entry = recent_.front();
    const auto unchanged = [](const auto& constant) { return version_of(constant.first) == constant.second; };
    if (!is_current(entry) || !std::ranges::all_of(entry.traced->trace.constants, unchanged)) {
      entry.traced = std::make_shared<CutTrace>(make_trace(signature, entry.probe));
      entry.generation = signature.generation;
      entry.probe.forget_unused();
    }
    return entry.traced;
  }

  // Parameters and buffers are stand-ins meanwhile, so that nothing can read them unnoticed. Only the parameters of
  // this rank's layers have been cast, or moved to a GPU, so the others pose as such too.
  Trace record_with_stand_ins(const Signature& signature, Probe& probe) const {
    std::vector<std::pair<at::Tensor, at::Tensor>> originals;
    const auto put_back = c10::make_scope_exit([&originals] {
      for (auto it = originals.rbegin(); it != originals.rend(); ++it) it->first.set_data(it->second);
    });
    const auto hide = [&](const at::Tensor& tensor, std::optional<at::ScalarType> dtype) {
      if (!tensor.defined()) return;
      Form form = Form::of(tensor);
      if (tensor.is_floating_point()) form.dtype = dtype.value_or(form.dtype);
      if (form.device.is_cpu() && !signature.inputs.empty()) form.device = signature.inputs.front().device;
      originals.emplace_back(tensor, tensor.variable_data());
      tensor.set_data(stand_in(form));
    };
    for (const at::Tensor& parameter : model_.module->parameters()) hide(parameter, signature.compute_dtype);
    for (const at::Tensor& buffer : model_.module->buffers()) hide(buffer, std::nullopt);
    // Not every step traces, so the lengths of shards that a trace exchanges are no part of a step's static graph.
    const StaticGraph::Step outside(nullptr);
    // What the traced forward learns about its sequence holds for no replay but that of its opaque calls.
    const auto forget = c10::make_scope_exit([outer = forward_modes()] { forward_modes() = outer; });
    const ForwardScope one_pass;
    return record(model_, signature.inputs, probe);
  }

  CutTrace make_trace(const Signature& signature, Probe& probe) const {
    CutTrace made{record_with_stand_ins(signature, probe)};
    std::vector<size_t> cuts = made.trace.markers;
    if (!points_.names.empty()) cuts = find_submodules(made.trace, *model_.module, points_.names);
    if (points_.first_has_the_start) cuts.erase(cuts.begin());
    made.segments = cut(made.trace, cuts);
    refuse_divided_writes(made.trace, made.segments);
    if (!shares_.empty()) check_fits_layers(made);

    uint64_t hash = 0;
    for (const Segment& segment : made.segments) {
      hash = random_bits(hash, segment.inputs.size());
      for (const Call& call : segment.calls(made.trace)) hash = random_key(hash, call.op.schema().name());
    }
    for (const auto& module : modules_) hash = random_bits(hash, module->is_training() ? 1 : 0);
    made.fingerprint = static_cast<int64_t>(hash);
    return made;
  }

  void check_fits_layers(const CutTrace& made) const {
    if (made.segments.size() != shares_.size()) {
      throw UsageError(
          "forward called pipe_split {} times for these inputs, but {} for the example; call it equally often",
          made.segments.size() - 1, shares_.size() - 1);
    }
    for (size_t i = 0; i < shares_.size(); ++i) {
      for (const std::string& name : state_used(made.trace, made.segments[i])) {
        if (shares_[i].contains(name)) continue;
        throw UsageError(
            "layer '{}' uses '{}' for these inputs, but did not for the example; trace with an example, and "
            "in a mode, that use it",
            layer_name(i), name);
      }
    }
  }

  Layer::Body model_;
  CutPoints points_;
  TraceOptions options_;
  std::shared_ptr<TracedSource> source_;
  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  std::vector<std::pair<at::Tensor, at::ScalarType>> dtypes_;  // Of the floating parameters, at first.
  std::vector<StateNames> shares_;                             // What each layer holds.
  std::mutex mutex_;
  std::list<Cached> recent_;
  size_t last_layer_ = 0;
  bool scheduled_ = false;
  std::atomic<int64_t> generation_ = 0;
};

Layers traced_layers(const Layer::Body& model, const Tensors& example_inputs, CutPoints points,
                     const TraceOptions& options) {
  return TracedModel::make_layers(std::make_shared<TracedModel>(model, std::move(points), options), example_inputs);
}

}  // namespace
}  // namespace detail::tracer

Stages trace(const Layer::Body& model, const Tensors& example_inputs, const std::vector<std::string>& points,
             const TraceOptions& options) {
  Stages stages;
  for (const Layer& layer : detail::tracer::traced_layers(model, example_inputs, {points}, options)) {
    stages.push_back({layer});
  }
  return stages;
}

Layers trace_layers(const Layer::Body& model, const Tensors& example_inputs, const std::vector<std::string>& names,
                    const TraceOptions& options) {
  if (names.empty()) throw UsageError("trace_layers needs the name of at least one submodule");
  return detail::tracer::traced_layers(model, example_inputs, {names, /*first_has_the_start=*/true}, options);
}

Tensors opaque_call(const torch::nn::Module& module, Layer::Forward function, Tensors inputs) {
  return detail::call_opaque(module, std::move(function), std::move(inputs));
}

void pipe_split() { detail::tracer::mark_split(); }

}  // namespace braid
