#pragma once

// The parts of LibTorch's autograd engine that braid builds on. LibTorch promises no stable interface for them, so the
// rest of braid reaches them only through this header.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <functional>
#include <memory>
#include <type_traits>
#include <unordered_set>
#include <utility>
#include <vector>

namespace braid::detail {

using Node = torch::autograd::Node;
using Edge = torch::autograd::Edge;
using Edges = std::vector<Edge>;
using SavedTensor = torch::autograd::SavedVariable;
using NodePreHook = torch::autograd::FunctionPreHook;
using NodePostHook = torch::autograd::FunctionPostHook;

/// The pointer that owns an autograd node: a `shared_ptr` in older LibTorch, an `intrusive_ptr` in newer.
using NodePtr = decltype(Edge::function);

template <typename T, typename... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>(std::forward<Args>(args)...);
  } else {
    return std::make_shared<T>(std::forward<Args>(args)...);
  }
}

// Building a graph.

/// The edge along which a tensor's gradient flows. The edge is invalid if the tensor is undefined or needs no gradient.
Edge gradient_edge(const at::Tensor& tensor);
Edges gradient_edges(at::TensorList tensors);

/// Makes `tensor`, which has no history yet, the next output of `node`.
void set_history(const at::Tensor& tensor, const NodePtr& node);

/// Gives `tensor` the place in the graph that `edge` leads to.
void set_gradient_edge(const at::Tensor& tensor, Edge edge);

/// A node that passes the gradient of `input` on unchanged.
NodePtr identity_node(const at::Tensor& input);

/// Removes a node's outgoing edge, so that no backward follows that edge any more.
void cut_edge(Node& node, size_t index);

/// The `sequence_nr` that this thread's next node will get.
uint64_t next_sequence_number();

// Leaves.

/// The leaf tensor to whose `.grad` a node adds. Null if the node is null or is no `AccumulateGrad`.
const at::Tensor* leaf_of(const Node* node);

/// The `AccumulateGrad` node of a leaf tensor. Null if no graph holds that node.
NodePtr accumulator_of(const at::Tensor& leaf);

/// The hooks that `Tensor::register_hook` has put on a leaf tensor.
std::vector<std::unique_ptr<NodePreHook>>& tensor_hooks(const at::Tensor& leaf);

/// Whether the edge `index` of a running node leads to a leaf, and no hook, anomaly check or `autograd::grad` call
/// would see the gradient on its way there.
bool only_accumulates(const Node& node, size_t index);

/// Lets a running node add to a leaf's `.grad` by itself. If that edge `only_accumulates`, this function calls `add`
/// with the leaf, under the leaf's lock, and returns what `add` returns. Otherwise it returns false.
bool try_accumulate(const Node& node, size_t index, c10::function_ref<bool(const at::Tensor& leaf)> add);

// Running a backward.

/// Runs backward from `roots`, adds to the leaves' gradients, and frees the graph.
void run_backward(const Edges& roots, const std::vector<at::Tensor>& gradients);

/// Returns the gradients that flow from `roots` into `targets`, as `autograd::grad` does.
std::vector<at::Tensor> run_grad(const Edges& roots, const std::vector<at::Tensor>& gradients, const Edges& targets,
                                 bool keep_graph);

// The innermost backward that this thread is running.

bool in_backward();

/// A number that differs from that of every other backward.
int backward_id();

/// Whether the backward was asked for chosen inputs only, as by `autograd::grad`.
bool backward_has_targets();

/// The nodes that the backward can reach. A lone root is not among them.
const std::unordered_set<Node*>& backward_nodes();

/// The node that is executing, or null.
NodePtr running_node();

/// Calls `callback` when the backward ends, after the callbacks that were queued before.
void queue_backward_callback(std::function<void()> callback);

}  // namespace braid::detail
