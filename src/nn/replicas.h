#pragma once

#include <braid/comm/group.h>
#include <braid/nn/layer.h>

#include <string>

namespace braid::detail {

/// The buffers of a module and its children, each once, named after `prefix` and a dot.
NamedTensors named_buffers(const torch::nn::Module& module, const std::string& prefix = "");
NamedTensors named_buffers(const Layers& layers);

/// Makes the group's models replicas of rank 0's. Collective. Every rank throws a `UsageError` that names the first
/// parameter or buffer in which the models differ: by name, order, shape, strides, dtype, or being frozen. Parameters
/// that have no value yet are compared, but their memory is not touched.
void replicate(const Parameters& parameters, const NamedTensors& buffers, const Group& group);

/// Gives the buffers the values of rank `root`, unnoticed by a graph that has saved them. Collective.
void broadcast_buffers(const NamedTensors& buffers, const Group& group, int root);

}  // namespace braid::detail
