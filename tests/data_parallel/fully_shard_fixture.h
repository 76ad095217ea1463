#pragma once

#include <braid/comm/counter.h>
#include <braid/comm/mesh.h>
#include <braid/data_parallel/fully_shard.h>

#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"

#include <torch/torch.h>

namespace braid::test {

inline constexpr int kDepth = 3;
inline constexpr auto kReduced = Accumulation::Reduced;
inline constexpr auto kSharded = Accumulation::Sharded;
inline constexpr auto kUnsharded = Accumulation::Unsharded;

inline void on_mesh(int replicas, int shards, const std::function<void(const Group&, const DataAxes&)>& body,
                    Backend backend = Backend::Shm) {
  const auto with_axes = [&](const Group& world) {
    const Mesh mesh(world, {{"replicate", replicas}, {"shard", shards}});
    body(world, {mesh["replicate"], mesh["shard"]});
  };
  on_ranks(replicas * shards, with_axes, backend);
}

inline at::Tensor batch_of(const Group& world, int number = 0) {
  return random({4, MlpStackImpl::kDim}, (100 * number) + world.rank());
}

inline at::Tensor loss_of(const Layers& layers, const at::Tensor& x) {
  return forward(layers, {x})[0].to(at::kFloat).square().mean();
}

// What a user without braid would do after backward.
inline void reduce_by_hand(const Parameters& plain, const Group& world, Reduce reduce = Reduce::Mean) {
  for (const Parameter& parameter : plain) {
    at::Tensor& gradient = parameter.tensor().mutable_grad();
    const at::Tensor used = at::full({}, gradient.defined() ? 1.0 : 0.0);
    if (!gradient.defined()) gradient = at::zeros_like(parameter.tensor());
    world.all_reduce({gradient, used}, reduce).wait();
    if (!used.is_nonzero()) gradient.reset();
  }
}

// A sharded model beside a plain one.
struct Twins {
  Twins(const std::function<Layers()>& build, Group world, const DataAxes& axes, const ShardOptions& options = {})
      : world(std::move(world)), plain(build()), layers(build()), sharded(fully_shard(layers, axes, options)) {}

  void backward(const std::function<at::Tensor(const Layers&)>& loss) const {
    for (const Layers& model : {plain, layers}) {
      if (const at::Tensor value = loss(model); value.requires_grad()) value.backward();
    }
  }
  void backward(int number = 0) const {
    backward([&](const Layers& model) { return loss_of(model, batch_of(world, number)); });
  }
  void expect_parity_and_step(Reduce reduce = Reduce::Mean) const {
    reduce_by_hand(parameters(plain), world, reduce);
    expect_gradients(sharded.parameters(), parameters(plain));
    descend(parameters(plain), 0.01);
    descend(sharded.parameters(), 0.01);
  }

  Group world;
  Layers plain;
  Layers layers;
  FullyShardedLayers sharded;
};

inline Layers mlp_layers() { return MlpStack(kDepth)->as_layers(); }

// A layer of the given parameters, which `function` gets after its input.
inline Layer layer_of(const std::string& name, const Tensors& weights,
                      const std::function<at::Tensor(const at::Tensor&, const Tensors&)>& function) {
  const auto module = std::make_shared<torch::nn::Module>();
  for (size_t i = 0; i < weights.size(); ++i) module->register_parameter(fmt::format("w{}", i), weights[i]);
  return {name, {module, [=](const Tensors& inputs) { return Tensors{function(inputs[0], weights)}; }}};
}

inline at::Tensor square_weight(uint64_t seed) { return 0.3 * random({MlpStackImpl::kDim, MlpStackImpl::kDim}, seed); }
inline at::Tensor project(const at::Tensor& x, const Tensors& weights) { return at::tanh(at::linear(x, weights[0])); }

using Counts = std::array<int64_t, 3>;
// All-gathers, reduce-scatters and all-reduces. There must have been nothing else.
inline Counts counts_of(const CommCounter& counter) {
  const Counts counts = {counter.count("shard", Operation::AllGather), counter.count("shard", Operation::ReduceScatter),
                         counter.count("replicate", Operation::AllReduce)};
  EXPECT_EQ(counter.total().count, counts[0] + counts[1] + counts[2]);
  return counts;
}

}  // namespace braid::test
