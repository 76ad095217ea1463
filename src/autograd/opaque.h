#pragma once

// The tracer records operators, so it cannot follow code that communicates, reads elements or makes autograd nodes of
// its own. Such code runs through `call_opaque`, which is one operator that carries a C++ function. The tracer learns
// the shapes of its results as it does for any operator, by a run on made-up elements, in which no collective moves
// data (comm/rehearsal.h). Each replay then calls the function itself.

#include <braid/comm/types.h>

#include "torch_internals/dispatch_modes.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/nn/module.h>

#include <functional>
#include <string>

namespace braid::detail {

/// Returns `function(inputs)`. A trace keeps `function`, which must therefore own all that it captures.
///
/// `state` holds the parameters and buffers that `function` uses besides its inputs. A later trace takes over the
/// shapes of the results if its call has the same place, `description`, and shapes of inputs and state.
Tensors call_opaque(const std::string& description, std::function<Tensors(Tensors)> function, Tensors inputs,
                    const Tensors& state = {});

/// The same for a function whose state is that of `module`.
Tensors call_opaque(const torch::nn::Module& module, std::function<Tensors(Tensors)> function, Tensors inputs);

/// Whether `op` is the operator behind `call_opaque`, whose first argument is the description.
bool is_opaque_call(const c10::OperatorHandle& op);

}  // namespace braid::detail
