#include "pipeline/tracer/replay.h"

#include <braid/error.h>

#include "torch_internals/strides.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <unordered_map>

namespace braid::detail::tracer {
namespace {

// A transfer loses strides, and mixed precision changes dtypes. `forward` has chosen its operators by both.
at::Tensor conform(const at::Tensor& tensor, const Form& form) {
  return with_strides(tensor, form.strides).to(form.dtype);
}

Tensors run_call(const Call& call, const Tensors& inputs) {
  const WithDispatchModes modes(call.modes);
  const at::AutoGradMode grad_mode(call.grad_mode);
  c10::Stack stack = with_tensors(call.arguments, inputs);
  call.op.callBoxed(stack);
  return tensors_in(stack);
}

void check_results(const Trace& trace, const Call& call, const Tensors& results) {
  bool as_traced = results.size() == call.outputs.size();
  for (size_t i = 0; as_traced && i < results.size(); ++i) {
    if (call.outputs[i] == kNoValue) continue;
    const Form& form = trace.values[call.outputs[i]].form;
    as_traced = results[i].sizes() == at::IntArrayRef(form.sizes) && results[i].scalar_type() == form.dtype;
  }
  if (as_traced) return;
  throw UsageError(
      "cannot replay a data-dependent shape: {} returned another shape or dtype than in the trace; make it follow from "
      "the shapes of the inputs, or cut the model into braid::Layers by hand",
      call.op.schema().name());
}

}  // namespace

Tensors replay(const Trace& trace, const Segment& segment, Tensors inputs) {
  std::unordered_map<int, at::Tensor> live;
  for (size_t i = 0; i < inputs.size(); ++i) {
    live[segment.inputs[i]] = conform(inputs[i], trace.values[segment.inputs[i]].form);
  }
  inputs.clear();
  const auto tensors_of = [&](const std::vector<int>& values) {
    Tensors tensors;
    for (const int value : values) {
      const auto found = live.find(value);
      tensors.push_back(found != live.end() ? found->second
                        : value == kNoValue ? at::Tensor()
                                            : trace.values[value].held);
    }
    return tensors;
  };

  auto spent = segment.spent.begin();
  for (const Call& call : segment.calls(trace)) {
    const Tensors results = run_call(call, tensors_of(call.inputs));
    check_results(trace, call, results);
    for (size_t i = 0; i < results.size(); ++i) {
      if (call.outputs[i] != kNoValue) live[call.outputs[i]] = results[i];
    }
    for (const int value : *spent++) live.erase(value);
  }
  return tensors_of(segment.outputs);
}

}  // namespace braid::detail::tracer
