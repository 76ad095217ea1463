#pragma once

/// \file
/// Cuts a TorchScript module into layers, for FSDP and for pipelines.

#include <braid/nn/layer.h>

#include <string>
#include <vector>

namespace braid {

/// Cuts the `forward` of a TorchScript module into one layer for each of the submodules `names`, for `fully_shard`,
/// `split` or `balance`. Each layer has its submodule's name, begins at that submodule's first call, and runs all that
/// `forward` does until the next layer begins. The first layer also runs what comes before its submodule. Together the
/// layers take and return what `Layer::Body(module)` does, with any shapes and along any branches.
///
/// Without `names`, a layer begins at each item of the outermost ModuleLists and Sequentials, and at each submodule
/// beside those, if it has parameters and the cut can be made. A cut that `names` asks for and that cannot be made
/// throws a UsageError.
///
/// The layers hold the module's own parameters and buffers, under the names that they have in Python. A layer's cost is
/// the number of weights that it multiplies with. Calling `train` on a layer's module sets the mode of all of `module`.
Layers script_layers(const torch::jit::Module& module, const std::vector<std::string>& names = {});

}  // namespace braid
