#pragma once

#include <braid/braid.h>

#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"

#include <torch/torch.h>

namespace braid::test {

inline constexpr int64_t kWidth = MlpStackImpl::kDim;

inline const Plan& mlp_plan() {
  static const Plan plan = {{"layers.*.up", Colwise()}, {"layers.*.down", Rowwise()}};
  return plan;
}

inline at::Tensor squared_error(const Tensors& outputs, const Tensors& targets) {
  return torch::mse_loss(outputs[0].to(targets[0].dtype()), targets[0]);
}

inline Batch random_batch(uint64_t seed, int64_t samples = 8) {
  return {{random({samples, kWidth}, 2 * seed)}, {random({samples, kWidth}, (2 * seed) + 1)}};
}

/// One of `parts` equal runs of the batch's samples.
inline Batch part_of(const Batch& batch, const Group& parts) { return split_batch(batch, parts.size())[parts.rank()]; }

inline at::Tensor loss_of(const Layers& layers, const Batch& batch) {
  return squared_error(forward(layers, batch.inputs), batch.targets);
}

inline void zero_gradients(const Parameters& parameters) {
  for (const Parameter& parameter : parameters) parameter.local().mutable_grad().reset();
}

/// Expects every gradient to be that of `reference`, on any layout of `world`.
inline void expect_same_gradients(const Parameters& actual, const Parameters& reference, const Group& world,
                                  double tolerance = 1e-5) {
  const GradientError worst = compare_gradients(actual, reference, world).at(0);
  EXPECT_LE(worst.relative, tolerance) << worst.name;
}

/// A module that has `tensor` as its `weight`, and multiplies by it.
inline Layer::Body product_with(const at::Tensor& tensor) {
  const auto module = std::make_shared<torch::nn::Module>();
  module->register_parameter("weight", tensor);
  return {module, [tensor](const Tensors& x) { return Tensors{x[0].matmul(tensor).tanh()}; }};
}

/// MLPs between the layers `first` and `last`, which hold one weight. The layers are deferred on request.
inline Layers tied_model(int depth, bool deferred = false) {
  const at::Tensor tied = 0.4 * random({kWidth, kWidth}, 99);
  Layers layers;
  const auto add = [&](const std::string& name, const std::function<Layer::Body()>& build) {
    layers.push_back(deferred ? Layer::deferred(name, build) : Layer(name, build()));
  };
  add("first", [tied] { return product_with(tied); });
  for (int i = 0; i < depth; ++i) {
    add(fmt::format("layers.{}", i), [i] {
      const Mlp mlp(kWidth, MlpStackImpl::kHidden);
      randomize(*mlp, i);
      return mlp;
    });
  }
  add("last", [tied] { return product_with(tied); });
  return layers;
}

}  // namespace braid::test
