#pragma once

#include <braid/comm/counter.h>
#include <braid/data_parallel/data_parallel.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

#include <torch/torch.h>

namespace braid::test {

/// A bucket size that holds exactly one MLP of the stack.
inline constexpr int64_t kMlpBytes =
    4 * ((2 * MlpStackImpl::kDim * MlpStackImpl::kHidden) + (3 * MlpStackImpl::kDim) + MlpStackImpl::kHidden);

/// The rows that `rank` sees in its `index`-th batch.
inline at::Tensor rows(int rank, int index, int64_t count = 4) {
  return random({count, MlpStackImpl::kDim}, (100 * index) + rank);
}

inline at::Tensor loss_of(const at::Tensor& output) { return output.square().mean(); }

inline int64_t all_reduces(const CommCounter& counter) { return counter.count("world", Operation::AllReduce); }

/// Averages the gradients of a plain model, one by one. A parameter that has none on any rank stays without.
inline void average_by_hand(const torch::nn::Module& model, const Group& world) {
  for (const at::Tensor& parameter : model.parameters()) {
    const at::Tensor users = torch::tensor(parameter.grad().defined() ? 1 : 0);
    const at::Tensor sum = parameter.grad().defined() ? parameter.grad().to_dense() : torch::zeros_like(parameter);
    world.all_reduce({sum, users}).wait();
    if (users.is_nonzero()) parameter.mutable_grad() = sum / world.size();
  }
}

inline bool same_on_all_ranks(const at::Tensor& tensor, const Group& world) {
  const at::Tensor first = tensor.detach().clone();
  world.broadcast(first, 0).wait();
  return first.equal(tensor);
}

/// A module whose forward is whatever function it is given.
struct AnyForward : torch::nn::Module {
  template <typename Function>
  auto forward(const Function& function) {
    return function();
  }
};

/// A stack of which forward runs only the chosen MLPs.
struct Branching : MlpStackImpl {
  using MlpStackImpl::MlpStackImpl;
  at::Tensor forward(at::Tensor x, const std::vector<int>& path) {
    for (const int i : path) x = layers[i]->as<Mlp>()->forward(x);
    return x;
  }
};

/// A model with buffers: `1.running_mean`, `1.running_var` and `1.num_batches_tracked`.
inline torch::nn::Sequential normalized_net() {
  torch::nn::Sequential net(torch::nn::Linear(MlpStackImpl::kDim, 6), torch::nn::BatchNorm1d(6), torch::nn::Tanh(),
                            torch::nn::Linear(6, 3));
  randomize(*net, 0);
  return net;
}

inline at::Tensor running_mean(const torch::nn::Sequential& net) { return net->named_buffers()["1.running_mean"]; }

inline BufferHook mean_of_statistics(const Group& world) {
  return [world](const NamedTensors& buffers) -> std::vector<Future> {
    return {world.all_reduce({buffers.at("1.running_mean"), buffers.at("1.running_var")}, Reduce::Mean)};
  };
}

}  // namespace braid::test
