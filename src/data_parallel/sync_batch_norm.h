#pragma once

// How synchronisation gets into a stock batch norm, whose forward is not virtual in LibTorch.
//
// A batch norm is known by the tensor that it passes as its running mean. That tensor carries a dispatch key, and owns
// a `BatchNormPeers`. The key's kernel turns `batch_norm` in training mode into `global_batch_norm`, however the module
// was called.

#include <torch/nn/module.h>

#include <memory>

namespace braid::detail {

class Replica;

/// Tells the synchronised batch norms of `module` which replica reduces their gradients.
void link_batch_norms(torch::nn::Module& module, const std::weak_ptr<Replica>& replica);

}  // namespace braid::detail
