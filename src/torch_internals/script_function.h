#pragma once

// Running TorchScript's graphs. LibTorch promises no stable interface for its IR, so the rest of braid reaches it only
// through this header and script_graph.h.

#include <torch/csrc/jit/api/module.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace braid::detail {

using ScriptIr = std::shared_ptr<torch::jit::Graph>;

/// An attribute of a module or of one of its submodules, with its dotted name. The module itself has the empty name.
struct ScriptAttribute {
  std::string name;
  c10::IValue value;
};

/// The attribute of `module` that a value is, in a graph whose first input is that module.
std::optional<ScriptAttribute> attribute_of(const torch::jit::Value* value, const torch::jit::Module& module);

/// Calls `visit` with the node, and then with each node inside it.
void visit_nodes(torch::jit::Node* node, const std::function<void(torch::jit::Node*)>& visit);

/// A copy of the graph of the module's `forward`, with the bodies of all calls in their places. `on_call` sees each
/// call before its body replaces it. Throws a UsageError if the module has no `forward`.
ScriptIr inlined_forward(const torch::jit::Module& module,
                         const std::function<void(torch::jit::Node* call)>& on_call = nullptr);

/// Makes the module's own methods run operator by operator too, when the program calls them directly.
void stop_optimising(const torch::jit::Module& module);

/// A graph whose first input is a module, ready to run.
///
/// The graph runs operator by operator, and is never optimised. After a few runs, TorchScript's profiling executor
/// would replace operators with others and merge their backward nodes. Recomputation would then see two different
/// forwards, and the operators that braid intercepts would no longer be called.
class ScriptFunction {
 public:
  /// `is_part` says that the graph is only a part of forward. FSDP may make a part's inputs require grad although no
  /// parameter lies behind them.
  ScriptFunction(const torch::jit::Module& module, const ScriptIr& graph, bool is_part = false);

  /// Runs the graph on a stack that begins with the module. A buffer to which the graph assigns a new tensor takes that
  /// tensor's elements, and so stays the tensor that data parallelism and checkpoints know. Throws a UsageError if
  /// the new tensor requires grad.
  c10::IValue operator()(c10::Stack stack) const;

 private:
  struct AssignedBuffer {
    c10::intrusive_ptr<c10::ivalue::Object> owner;
    size_t slot = 0;
    at::Tensor tensor;
    bool may_have_gradient = true;
  };

  std::shared_ptr<torch::jit::Function> function_;
  std::vector<AssignedBuffer> assigned_;
};

/// Any values of a script as tensors, which can pass between layers and ranks: the tensors among the values, each once,
/// and then a tensor of bytes that holds all the rest.
std::vector<at::Tensor> pack_script_values(c10::Stack values);

/// The values again, with their tensors' strides, which a transfer may have lost. `module` knows their classes.
c10::Stack unpack_script_values(std::vector<at::Tensor> packed, const torch::jit::Module& module);

}  // namespace braid::detail
