#pragma once

#include <braid/comm/group.h>

#include <torch/nn/module.h>

#include <memory>
#include <string>

namespace braid::detail {

class Replica;

/// The ranks whose batches one batch norm joins.
struct BatchNormPeers {
  std::string name;
  Group group;
  /// A stock module that keeps no statistics gets an empty tensor as its running mean. This is then that module.
  const torch::nn::Module* without_statistics = nullptr;
  std::weak_ptr<Replica> replica;  ///< Set under `DataParallel`, which may give each rank's loss a weight.
};

/// The arguments of `batch_norm` besides its input. Any of the tensors may be undefined.
struct BatchNormArguments {
  at::Tensor weight, bias, running_mean, running_var;
  double momentum = 0;
  double eps = 0;
};

/// `batch_norm` in training mode, with the statistics of all of the peers' inputs. Forward and backward each take one
/// all-reduce, and never make the host wait for a GPU.
at::Tensor global_batch_norm(const at::Tensor& input, const BatchNormArguments& arguments,
                             const std::shared_ptr<BatchNormPeers>& peers);

/// Throws if the running backward has passed a batch norm with another weight than that of `parameter`'s replica, as it
/// may on its way from one model into another.
void expect_batch_norm_weight(double weight, const std::string& parameter);

}  // namespace braid::detail
