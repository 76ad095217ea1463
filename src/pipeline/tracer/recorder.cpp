// While `forward` is recorded, a tensor is either *traced* or *known*. Inputs, parameters, buffers and random draws are
// traced, and so is all that is computed from them: those operators are recorded, and return stand-ins. An operator on
// known tensors alone, such as one that builds a mask or fills a cache of the module's, simply runs. A known tensor
// enters the trace as a constant where a recorded operator reads it, and becomes traced where one writes to it.

#include "pipeline/tracer/recorder.h"

#include "autograd/opaque.h"
#include "autograd/tape.h"
#include "pipeline/tracer/probe.h"
#include "torch_internals/autograd.h"
#include "torch_internals/dispatch_modes.h"
#include "torch_internals/tensor.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace braid::detail::tracer {
namespace {

using WeakTensor = c10::weak_intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>;

// For each tensor among the arguments, whether the operator changes it. Unlike the schema, this knows of batch norm.
std::vector<bool> written_tensors(const c10::OperatorHandle& op, const c10::Stack& arguments) {
  SchemaInfo schema(op.schema());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isBool()) schema.addArgumentValue(op.schema().arguments()[i].name(), arguments[i]);
  }
  std::vector<bool> written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const size_t count = tensors_in({arguments[i]}).size();
    written.insert(written.end(), count, count > 0 && schema.is_mutable({c10::SchemaArgType::input, i}));
  }
  return written;
}

class Recorder {
 public:
  Recorder(const torch::nn::Module& module, Probe& probe) : probe_(probe) {
    for (const auto& items : {module.named_parameters(), module.named_buffers()}) {
      for (const auto& item : items) {
        if (!item.value().defined() || bound_.contains(id_of(item.value()))) continue;
        bind(item.value(), add_value({.form = Form::of(item.value()), .held = item.value(), .name = item.key()}));
      }
    }
  }

  at::Tensor add_input(const Form& form) {
    at::Tensor input = stand_in(form);
    trace_.inputs.push_back(bind(input, add_value({form})));
    return input.set_requires_grad(at::GradMode::is_enabled() && input.is_floating_point());
  }

  void mark() { trace_.markers.push_back(trace_.calls.size()); }

  c10::Stack intercept(const c10::OperatorHandle& op, c10::Stack arguments) {
    const Tensors tensors = tensors_in(arguments);
    // LibTorch's attention asks this of its query and key, and the answer may need no elements.
    if (op.schema().name() == "aten::equal" && is_traced()(tensors[0])) {
      if (tensors[0].is_same(tensors[1])) return {true};
      if (tensors[0].sizes() != tensors[1].sizes()) return {false};
    }
    const std::vector<bool> written = written_tensors(op, arguments);
    for (size_t i = 0; i < tensors.size(); ++i) note_use(op, tensors[i], written[i]);
    if (op.hasTag(at::Tag::nondeterministic_seeded) || std::ranges::any_of(tensors, is_traced())) {
      return record_call(op, arguments, written);
    }
    op.callBoxed(arguments);
    for (const at::Tensor& result : tensors_in(arguments)) {
      const auto is_its_base = [&result](const at::Tensor& tensor) { return result.is_alias_of(tensor); };
      if (std::ranges::none_of(tensors, is_its_base)) made_.try_emplace(storage_id(result), Made{result.storage()});
    }
    return arguments;
  }

  Trace finish(Tensors outputs) && {
    for (const at::Tensor& output : outputs) {
      const bool constant = output.defined() && !is_traced()(output);
      // The caller may change what it is returned.
      trace_.outputs.push_back(!output.defined() ? kNoValue : constant ? copy_of(output) : value_of(output));
    }
    outputs.clear();
    std::vector<WeakTensor> stand_ins;
    for (const auto& [key, binding] : std::exchange(bound_, {})) {
      if (!trace_.values[binding.second].held.defined()) stand_ins.emplace_back(binding.first.getIntrusivePtr());
    }
    if (!std::ranges::all_of(stand_ins, &WeakTensor::expired)) {
      refuse_unregistered_state("it keeps a tensor that it computed from its inputs or parameters");
    }
    return std::move(trace_);
  }

 private:
  // The memory of known tensors that `forward` made.
  struct Made {
    at::Storage storage;
    int traced_as = kNoValue;  // All of it, flat, once a recorded operator has written to it.
  };

  std::function<bool(const at::Tensor&)> is_traced() const {
    return [this](const at::Tensor& tensor) {
      const auto made = made_.find(storage_id(tensor));
      return made != made_.end() ? made->second.traced_as != kNoValue
                                 : by_memory_.contains(storage_id(tensor)) || tensor.requires_grad();
    };
  }

  [[noreturn]] static void refuse_unregistered_state(std::string_view finding) {
    throw UsageError(
        "cannot trace forward: {}; pass the tensor to register_buffer and change it in place, so that a replay can too",
        finding);
  }

  void note_use(const c10::OperatorHandle& op, const at::Tensor& tensor, bool written) {
    if (is_traced()(tensor) || made_.contains(storage_id(tensor))) return;
    if (written) refuse_unregistered_state(fmt::format("{} changes a tensor from outside it", op.schema().name()));
    if (constants_.insert(id_of(tensor)).second) trace_.constants.emplace_back(tensor, version_of(tensor));
  }

  int add_value(Value value) {
    const auto index = static_cast<int>(trace_.values.size());
    if (value.root == kNoValue) value.root = index;
    trace_.values.push_back(std::move(value));
    return index;
  }

  int bind(const at::Tensor& tensor, int value) {
    bound_[id_of(tensor)] = {tensor, value};
    by_memory_[storage_id(tensor)] = value;
    return value;
  }

  void add_call(const c10::OperatorHandle& op, const c10::Stack& arguments, std::vector<int> inputs,
                std::vector<int> outputs, std::vector<int> written = {}) {
    auto modes = dispatch_modes();
    modes.included_ = modes.included_.remove(kTracerKey);
    modes.excluded_ = modes.excluded_.remove(kTracerKey);
    trace_.calls.push_back({op, with_tensors(arguments, Tensors(inputs.size(), mark_)), std::move(inputs),
                            std::move(outputs), std::move(written), at::GradMode::is_enabled(), modes});
  }

  // Records an operator that `forward` did not call itself.
  int derive(const char* name, int input, const c10::Stack& others, Form form, int root) {
    c10::Stack arguments = {mark_};
    arguments.insert(arguments.end(), others.begin(), others.end());
    const int output = add_value({.form = std::move(form), .root = root});
    add_call(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), arguments, {input}, {output});
    return output;
  }

  int constant(const at::Tensor& tensor) {
    // Memory that `forward` made may change before it ends, and that of `from_blob` may be gone by then.
    const bool lasts = tensor.storage().resizable() && !made_.contains(storage_id(tensor));
    const bool wrapped = is_wrapped_number(tensor);
    const at::Tensor held = lasts || wrapped || tensor.requires_grad() ? tensor : tensor.clone();
    return add_value({.form = Form::of(held), .held = held});
  }

  int copy_of(const at::Tensor& known) {
    const int source = constant(known);
    return derive("aten::clone", source, {c10::IValue()}, trace_.values[source].form, kNoValue);
  }

  // Known tensors are linked to their views by their memory alone, so all of it becomes one value.
  void begin_tracing_memory(const at::Tensor& known) {
    Made& made = made_.at(storage_id(known));
    made.traced_as = copy_of(at::empty({0}, known.options()).set_(made.storage).clone());
  }

  int value_of(const at::Tensor& tensor) {
    if (const auto found = bound_.find(id_of(tensor)); found != bound_.end()) {
      if (!trace_.values[found->second.second].held.defined()) refuse_own_gradients(tensor);
      return found->second.second;
    }
    if (const auto made = made_.find(storage_id(tensor)); made != made_.end() && made->second.traced_as != kNoValue) {
      const int whole = made->second.traced_as;
      const Form form = Form::of(tensor);
      const int view =
          derive("aten::as_strided", whole, {form.sizes, form.strides, tensor.storage_offset()}, form, whole);
      make_stand_in(tensor);
      return bind(tensor, view);
    }
    // `data()` and the factories in namespace torch make a second tensor on the same memory, without an operator.
    if (const auto twin = by_memory_.find(storage_id(tensor)); twin != by_memory_.end()) {
      refuse_own_gradients(tensor);
      const int original = twin->second;
      const int alias = derive("aten::detach", original, {}, Form::of(tensor), trace_.values[original].root);
      bound_[id_of(tensor)] = {tensor, alias};
      return alias;
    }
    return constant(tensor);
  }

  static void refuse_own_gradients(const at::Tensor& tensor) {
    if (!tensor.requires_grad() || (!tensor.grad_fn() && tensor_hooks(tensor).empty())) return;
    throw UsageError(
        "cannot trace forward: it uses {}, which a replay would leave out of backward; register that code as an "
        "operator with TORCH_LIBRARY, run it in braid::opaque_call, or cut the model into braid::Layers by hand",
        tensor.grad_fn() ? "the autograd function " + tensor.grad_fn()->name() : "a hook on a tensor");
  }

  c10::Stack record_call(const c10::OperatorHandle& op, const c10::Stack& arguments, const std::vector<bool>& written) {
    const Tensors tensors = tensors_in(arguments);
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (written[i] && !is_traced()(tensors[i])) begin_tracing_memory(tensors[i]);
    }
    Tensors shown = tensors;
    std::vector<bool> known;
    std::vector<int> inputs;
    std::vector<int> changed;
    for (size_t i = 0; i < tensors.size(); ++i) {
      known.push_back(!is_traced()(tensors[i]));
      inputs.push_back(value_of(tensors[i]));
      if (known[i]) shown[i] = trace_.values[inputs[i]].held;
      if (!written[i]) continue;
      changed.push_back(inputs[i]);
      const Value& root = trace_.values[trace_.values[inputs[i]].root];
      if (root.held.defined() && root.name.empty()) {
        refuse_unregistered_state(fmt::format("{} changes a view of a constant", op.schema().name()));
      }
    }

    c10::Stack probed = with_tensors(arguments, shown);
    // Two functions may look alike and capture different values, so only the same call of a later trace is equal.
    if (is_opaque_call(op)) probed[0] = fmt::format("{}: {}", trace_.calls.size(), probed[0].toStringRef());
    const Outcome outcome = probe_.run(op, probed, known);
    const bool needs_gradient = at::GradMode::is_enabled() && std::ranges::any_of(tensors, &at::Tensor::requires_grad);
    Tensors results;
    std::vector<int> outputs;
    for (const auto& [form, shares, same] : outcome.results) {
      const at::Tensor& result = results.emplace_back(same ? tensors[*shares] : stand_in(form));
      if (same && (known[*shares] || form == Form::of(result))) {
        outputs.push_back(kNoValue);
      } else {
        if (same) set_layout(result, form.sizes, form.strides);
        const int root = shares ? trace_.values[inputs[*shares]].root : kNoValue;
        outputs.push_back(bind(result, add_value({.form = form, .root = root})));
      }
      // Only so does a custom autograd function leave its node on the stand-in, where it can be noticed.
      const bool is_held = same && trace_.values[inputs[*shares]].held.defined();
      if (needs_gradient && !is_held && result.is_floating_point()) result.set_requires_grad(true);
    }
    add_call(op, arguments, std::move(inputs), std::move(outputs), std::move(changed));
    return with_tensors(outcome.returned, results);
  }

  Trace trace_;
  Probe& probe_;
  at::Tensor mark_ = at::empty({0});
  // Each of these keeps alive what its keys point to.
  std::unordered_map<TensorId, std::pair<at::Tensor, int>> bound_;
  std::unordered_map<const void*, Made> made_;
  std::unordered_map<const void*, int> by_memory_;
  std::unordered_set<TensorId> constants_;  // Those of `trace_`.
};

thread_local Recorder* running_recorder = nullptr;

void intercept_operator(const c10::OperatorHandle& op, c10::Stack* stack) {
  const WithoutDispatchKey only_the_outermost(kTracerKey);
  if (running_recorder == nullptr) throw UsageError("cannot trace forward: it runs operators on another thread");
  const auto first = stack->end() - std::ssize(op.schema().arguments());
  c10::Stack arguments(first, stack->end());
  stack->erase(first, stack->end());
  const c10::Stack results = running_recorder->intercept(op, std::move(arguments));
  stack->insert(stack->end(), results.begin(), results.end());
}

torch::Library intercept_all_operators() {
  torch::Library library(torch::Library::IMPL, "_", kTracerKey, __FILE__, __LINE__);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept_operator>());
  return library;
}

}  // namespace

Trace record(const Layer::Body& model, const std::vector<Form>& inputs, Probe& probe) {
  static const torch::Library at_first_use = intercept_all_operators();
  if (running_recorder != nullptr) throw UsageError("cannot trace a forward that calls traced layers");
  Recorder recorder(*model.module, probe);
  Tensors tensors;
  for (const Form& input : inputs) tensors.push_back(recorder.add_input(input));

  running_recorder = &recorder;
  const auto stop = c10::make_scope_exit([] { running_recorder = nullptr; });
  // An empty tape, so that the probes stay off that of a layer that is being recomputed.
  ops::detail::Tape().replay([&] {
    const WithDispatchKey intercept(kTracerKey);
    tensors = model.forward(std::move(tensors));
  });
  return std::move(recorder).finish(std::move(tensors));
}

void mark_split() {
  if (running_recorder != nullptr) running_recorder->mark();
}

}  // namespace braid::detail::tracer
