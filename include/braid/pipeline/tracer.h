#pragma once

/// \file
/// The tracer front end: stages from a module with an ordinary `forward`. It records the operators that `forward` calls
/// on stand-ins for the inputs and parameters, so it reads no parameter's value and changes nothing. The layers replay
/// their share of the record on the module's own parameters and buffers, and trace again in each step and at each new
/// input shape or training mode. docs/pipeline.md says what the tracer refuses, and what memory it needs.

#include <braid/nn/layer.h>
#include <braid/pipeline/split.h>

#include <string>
#include <vector>

namespace braid {

/// The settings of `trace` and `trace_layers`.
struct TraceOptions {
  /// Whether `forward` is traced again in each step of a pipeline, or outside one in each call, so that a change to the
  /// C++ values that it reads takes effect. False saves that time, for a `forward` whose C++ values never change.
  bool retrace = true;
};

/// Cuts `model` into stages of one layer each. A stage begins where each submodule that `points` names begins or,
/// without `points`, at each call of `pipe_split`. Only the shapes and dtypes of `example_inputs` count.
Stages trace(const Layer::Body& model, const Tensors& example_inputs, const std::vector<std::string>& points = {},
             const TraceOptions& options = {});

/// Cuts `model` into one layer for each of the submodules `names`, for `split` or `balance`. Each layer has its
/// submodule's name and an estimated cost, and runs all that `forward` does until the next layer begins. The first
/// layer also runs what comes before its submodule. Calling `train` on a layer's module calls `train` on `model`.
Layers trace_layers(const Layer::Body& model, const Tensors& example_inputs, const std::vector<std::string>& names,
                    const TraceOptions& options = {});

/// Returns `function(inputs)`, which a trace keeps as one call, like a leaf module of `torch.fx`. The function may
/// therefore read elements, communicate and use autograd functions. It may use the parameters and buffers of `module`,
/// and must get every other tensor of the forward pass through `inputs`. The shapes of its results must follow from
/// those of `inputs`: the tracer finds them by one call on zeros, in which collectives move no data. A trace calls
/// `function` after `forward` has returned, so `function` must capture no local variable by reference.
Tensors opaque_call(const torch::nn::Module& module, Layer::Forward function, Tensors inputs);

/// In a `forward`, marks where `trace` begins a stage. The call does nothing outside a trace.
void pipe_split();

}  // namespace braid
