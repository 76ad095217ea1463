#pragma once

/// \file
/// Batch norm with the statistics of all ranks' samples, like PyTorch's `SyncBatchNorm`.

#include <braid/comm/group.h>
#include <braid/nn/layer.h>
#include <braid/nn/script_module.h>

namespace braid {

/// Makes every batch norm of `module` normalise with the statistics of all of the group's batches together, as
/// `SyncBatchNorm.convert_sync_batchnorm` does in PyTorch. The outputs, the running statistics and, under data
/// parallelism, the gradients are then those of one process with the whole batch.
///
/// The modules stay the stock ones, or any others that pass a buffer to `batch_norm` as its running mean. In training
/// mode their forward and backward are collective, and the ranks' batches may differ in size or be empty. In evaluation
/// mode they do not communicate. A clone of the module has plain batch norm.
///
/// The call is collective, and must come before `DataParallel`.
void sync_batch_norm(torch::nn::Module& module, const Group& group);

/// Synchronises the batch norm of the module in a holder, such as one that `TORCH_MODULE` defines.
template <typename M>
void sync_batch_norm(const torch::nn::ModuleHolder<M>& module, const Group& group) {
  sync_batch_norm(*module.ptr(), group);
}

/// Synchronises the batch norm of a module that is held by a shared pointer.
inline void sync_batch_norm(const std::shared_ptr<torch::nn::Module>& module, const Group& group) {
  if (!module) throw UsageError("sync_batch_norm was given a null module; construct the model first");
  sync_batch_norm(*module, group);
}

/// Synchronises the batch norm of a TorchScript module.
void sync_batch_norm(const torch::jit::Module& module, const Group& group);

/// Synchronises the batch norm of each layer, when that layer is built.
void sync_batch_norm(const Layers& layers, const Group& group);

}  // namespace braid
