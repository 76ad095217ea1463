#include "autograd/opaque.h"

#include "autograd/forward_context.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/library.h>

#include <algorithm>

namespace braid::detail {
namespace {

constexpr const char* kOpaqueCall = "braid::opaque_call";

/// A function, with what the traced forward had put into the thread's modes when it was called, such as the length of
/// the sequence.
struct OpaqueFunction : torch::CustomClassHolder {
  OpaqueFunction(std::function<Tensors(Tensors)> function, Tensors state)
      : function(std::move(function)), state(std::move(state)), modes(forward_modes()) {
    modes.sample_keys.reset();
  }

  /// `inputs` ends with the mode `sample_keys`, which is a value of the trace.
  Tensors operator()(Tensors inputs) const {
    ForwardModes& running = forward_modes();
    const ForwardModes outer = std::exchange(running, modes);
    const auto restore = c10::make_scope_exit([&] {
      const NextMean next_mean = running.next_mean;
      running = outer;
      running.next_mean = next_mean;
    });
    // These two belong to one run of a layer, and not to the code that was traced.
    running.graph_lasts = outer.graph_lasts;
    running.next_mean = outer.next_mean;
    running.sample_keys = std::move(inputs.back());
    inputs.pop_back();
    return function(std::move(inputs));
  }

  std::function<Tensors(Tensors)> function;
  Tensors state;
  ForwardModes modes;
};

// The arguments are the description, the function, the inputs and the state.
void run_opaque(const c10::OperatorHandle& /*op*/, c10::Stack* stack) {
  const Tensors state = torch::jit::pop(*stack).toTensorVector();
  Tensors inputs = torch::jit::pop(*stack).toTensorVector();
  const auto opaque = c10::static_intrusive_pointer_cast<OpaqueFunction>(torch::jit::pop(*stack).toCapsule());
  stack->pop_back();

  // The function finds its state in its module, so made-up elements must go into those very tensors.
  std::vector<std::pair<at::Tensor, at::Tensor>> originals;
  const auto put_back = c10::make_scope_exit([&originals] {
    for (auto it = originals.rbegin(); it != originals.rend(); ++it) it->first.set_data(it->second);
  });
  for (size_t i = 0; i < state.size(); ++i) {
    const at::Tensor& own = opaque->state[i];
    if (own.is_same(state[i])) continue;
    originals.emplace_back(own, own.variable_data());
    own.set_data(state[i]);
  }

  // A trace relies on strides, which could otherwise follow the elements.
  Tensors outputs = (*opaque)(std::move(inputs));
  for (at::Tensor& output : outputs) {
    if (output.defined()) output = output.contiguous();
  }
  stack->emplace_back(std::move(outputs));
}

// The tag keeps the tracer from folding a call on constants into a constant.
TORCH_LIBRARY_FRAGMENT(braid, library) {
  library.def(
      torch::schema("opaque_call(str description, Capsule function, Tensor[] inputs, Tensor[] state) -> Tensor[]"),
      {at::Tag::nondeterministic_seeded});
  library.impl("opaque_call", c10::DispatchKey::CompositeImplicitAutograd,
               torch::CppFunction::makeFromBoxedFunction<&run_opaque>());
}

}  // namespace

Tensors call_opaque(const std::string& description, std::function<Tensors(Tensors)> function, Tensors inputs,
                    const Tensors& state) {
  if (!tracing()) return function(std::move(inputs));
  static const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(kOpaqueCall, "");
  Tensors defined;
  std::ranges::copy_if(state, std::back_inserter(defined), &at::Tensor::defined);
  inputs.push_back(forward_modes().sample_keys);
  c10::Stack stack = {description,
                      c10::IValue::make_capsule(c10::make_intrusive<OpaqueFunction>(std::move(function), defined)),
                      inputs, defined};
  op.callBoxed(stack);
  return stack.front().toTensorVector();
}

Tensors call_opaque(const torch::nn::Module& module, std::function<Tensors(Tensors)> function, Tensors inputs) {
  if (!tracing()) return function(std::move(inputs));
  Tensors state = module.parameters();
  std::ranges::copy(module.buffers(), std::back_inserter(state));
  const std::string description = fmt::format("{} of {}", function.target_type().name(), fmt::ptr(&module));
  return call_opaque(description, std::move(function), std::move(inputs), state);
}

bool is_opaque_call(const c10::OperatorHandle& op) { return op.schema().name() == kOpaqueCall; }

}  // namespace braid::detail
