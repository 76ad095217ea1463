// Adding a weight's gradient in place must look, from outside, like autograd's own accumulation.

#include <braid/nn/backward.h>
#include <braid/ops/ops.h>

#include "tests/helpers/parity.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <thread>

namespace braid::test {
namespace {

struct AfterAccumulation : torch::autograd::PostAccumulateGradHook {
  explicit AfterAccumulation(Tensors& seen) : seen(&seen) {}
  void operator()(const at::Tensor& leaf) override { seen->push_back(leaf.grad().clone()); }

  Tensors* seen;
};

struct Doubling : torch::autograd::FunctionPreHook {
  Tensors operator()(const Tensors& grads) override { return {2 * grads[0]}; }
};

/// A weight that is an embedding and a head, and already has a gradient.
class Accumulation : public ::testing::Test {
 protected:
  Accumulation() {
    const ops::PlainScope plain;
    gradient = torch::autograd::grad({loss()}, {weight})[0];
    weight.mutable_grad() = earlier.clone();
  }

  at::Tensor loss() const { return ops::linear(ops::embedding(tokens, weight), weight).sin().sum(); }

  at::Tensor weight = (0.2 * random({40, 33}, 1)).requires_grad_();
  at::Tensor tokens = at::arange(50) % 7;
  at::Tensor earlier = random({40, 33}, 2);
  at::Tensor gradient;
};

TEST_F(Accumulation, AddsInPlaceAndStillRunsTheLeafsHooks) {
  Tensors finished;
  Tensors arrived;
  torch::autograd::impl::set_post_acc_grad_hooks(weight, std::make_unique<AfterAccumulation>(finished));
  const auto leaf = torch::autograd::impl::grad_accumulator(weight);
  leaf->add_post_hook(
      std::make_unique<torch::autograd::utils::LambdaPostHook>([&](const Tensors& results, const Tensors& grads) {
        arrived.push_back(grads[0]);
        return results;
      }));
  const at::Tensor total = weight.grad();
  loss().backward();

  EXPECT_TRUE(weight.grad().is_same(total));
  ASSERT_EQ(finished.size(), 1);
  EXPECT_TRUE(close(finished[0], earlier + gradient));
  ASSERT_EQ(arrived.size(), 1);
  EXPECT_TRUE(arrived[0].is_sparse()) << "the gradient was built whole";
}

TEST_F(Accumulation, AddsInPlaceInTheWeightPassOfASplitBackward) {
  bool arrived_whole = true;
  const auto leaf = torch::autograd::impl::grad_accumulator(weight);
  leaf->add_post_hook(
      std::make_unique<torch::autograd::utils::LambdaPostHook>([&](const Tensors& results, const Tensors& grads) {
        arrived_whole = !grads[0].is_sparse();
        return results;
      }));
  const at::Tensor input = random({5, 33}, 3).requires_grad_();
  const at::Tensor grad = random({5, 40}, 4);
  backward_weights(backward_inputs({ops::linear(input, weight)}, {grad}, {input}).second);
  EXPECT_FALSE(arrived_whole);
  EXPECT_TRUE(close(weight.grad(), earlier + grad.t().mm(input.detach())));
}

TEST_F(Accumulation, MakesTheFirstGradient) {
  weight.mutable_grad().reset();
  loss().backward();
  EXPECT_TRUE(close(weight.grad(), gradient));
}

TEST_F(Accumulation, CombinesWithOtherUsesOfTheWeightInEitherOrder) {
  const at::Tensor first = weight.sum();
  (first + loss()).backward();
  const at::Tensor fused_first = loss();
  (fused_first + weight.sum()).backward();
  EXPECT_TRUE(close(weight.grad(), earlier + 2 * (gradient + 1)));
}

TEST_F(Accumulation, LeavesGradAloneUnderAutogradGrad) {
  EXPECT_TRUE(close(torch::autograd::grad({loss()}, {weight})[0], gradient));
  EXPECT_TRUE(at::equal(weight.grad(), earlier));
}

TEST_F(Accumulation, AddsOnlyToTheInputsThatBackwardNames) {
  const at::Tensor other = random({35, 33}, 3).requires_grad_();
  (loss() + ops::linear(other, weight).sum()).backward({}, {}, false, Tensors{other});
  EXPECT_TRUE(at::equal(weight.grad(), earlier));
  loss().backward({}, {}, false, Tensors{weight});
  EXPECT_TRUE(close(weight.grad(), earlier + gradient));
}

TEST_F(Accumulation, ShowsATensorHookTheWholeGradient) {
  weight.register_hook([](const at::Tensor& grad) { return 2 * grad; });
  loss().backward();
  EXPECT_TRUE(close(weight.grad(), earlier + 2 * gradient));
}

TEST_F(Accumulation, ShowsAPreHookOfTheLeafTheWholeGradient) {
  const auto leaf = torch::autograd::impl::grad_accumulator(weight);
  leaf->add_pre_hook(std::make_unique<Doubling>());
  loss().backward();
  EXPECT_TRUE(close(weight.grad(), earlier + 2 * gradient));
}

TEST_F(Accumulation, AddsToAGradientOfAnotherLayout) {
  weight.mutable_grad() = earlier.t().contiguous().t();
  loss().backward();
  EXPECT_TRUE(close(weight.grad(), earlier + gradient));
}

TEST_F(Accumulation, SkipsAWeightThatWasFrozenAfterForward) {
  const at::Tensor recorded = loss();
  weight.requires_grad_(false);
  recorded.backward();
  EXPECT_TRUE(at::equal(weight.grad(), earlier));
}

TEST_F(Accumulation, ReachesALeafThroughACast) {
  const at::Tensor narrow = weight.to(at::kBFloat16);
  ops::linear(ops::embedding(tokens, narrow), narrow).sin().sum().backward();
  EXPECT_TRUE(close(weight.grad(), earlier + gradient, 2e-2));
}

TEST_F(Accumulation, LosesNothingWhenThreadsShareAWeight) {
  const auto twenty_passes = [&] {
    for (int i = 0; i < 20; ++i) loss().backward();
  };
  std::thread other(twenty_passes);
  twenty_passes();
  other.join();
  EXPECT_TRUE(close(weight.grad(), earlier + 40 * gradient));
}

// A sharded weight has no memory by the time of a split backward's second pass.
TEST(WeightGradient, NeverReadsTheWeight) {
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const Tensors weights{random({33}, 1).to(dtype).requires_grad_(), random({40, 33}, 2).to(dtype).requires_grad_()};
    const at::Tensor input = random({50, 33}, 3).to(dtype);
    const at::Tensor loss = ops::rms_norm(input, weights[0], 1e-5).sum() + ops::linear(input, weights[1]).sum();
    const Tensors expected = torch::autograd::grad({loss}, weights, {}, /*retain_graph=*/true);
    for (const at::Tensor& weight : weights) weight.storage().set_data_ptr_noswap(at::DataPtr(nullptr, at::kCPU));
    loss.backward();
    for (size_t i = 0; i < weights.size(); ++i) EXPECT_TRUE(at::equal(weights[i].grad(), expected[i]));
  }
}

}  // namespace
}  // namespace braid::test
