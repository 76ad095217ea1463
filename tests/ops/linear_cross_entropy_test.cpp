// The loss of a head that works in chunks, against ATen's operators on all the logits.

#include <braid/nn/backward.h>
#include <braid/ops/ops.h>

#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"
#include "tests/mock/mock.h"
#include "tests/ops/peak_bytes.h"

#include <c10/util/ScopeExit.h>

namespace braid::test {
namespace {

/// A head with the given sizes, and the loss and gradients that ATen gives for a loss scaled by kUpstream.
struct Head {
  static constexpr double kUpstream = -0.37;

  Head(int64_t tokens, int64_t classes)
      : input(random({tokens, 8}, 1).requires_grad_()),
        weight((0.3 * random({classes, 8}, 2)).requires_grad_()),
        targets((at::arange(tokens) * 7919 % classes).masked_fill(at::arange(tokens) % 6 == 1, ops::kIgnoreIndex)),
        loss(at::cross_entropy_loss(at::linear(input, weight), targets, {}, at::Reduction::Sum)),
        grads(torch::autograd::grad({kUpstream * loss}, {input, weight})) {}

  at::Tensor scaled_loss() const { return kUpstream * ops::linear_cross_entropy(input, weight, targets); }

  at::Tensor input, weight, targets, loss;
  Tensors grads;
};

/// The parameter is a number of tokens, which make one chunk or three.
class LinearCrossEntropy : public ::testing::TestWithParam<int64_t>, protected Head {
 protected:
  LinearCrossEntropy() : Head(GetParam(), 150'000) {}
};

INSTANTIATE_TEST_SUITE_P(Tokens, LinearCrossEntropy, ::testing::Values(9, 137), ::testing::PrintToStringParamName());

TEST_P(LinearCrossEntropy, GivesAtensGradientsAndAddsThemAgainWithARetainedGraph) {
  const at::Tensor actual = scaled_loss();
  EXPECT_TRUE(close(actual, kUpstream * loss));
  actual.backward({}, /*retain_graph=*/true);
  EXPECT_TRUE(close(input.grad(), grads[0]));
  EXPECT_TRUE(close(weight.grad(), grads[1]));
  const at::Tensor total = weight.grad();
  actual.backward();
  EXPECT_TRUE(close(input.grad(), 2 * grads[0]));
  EXPECT_TRUE(close(total, 2 * grads[1]));
}

TEST_P(LinearCrossEntropy, ZLossChangesTheGradientsAndNotTheResult) {
  constexpr double kCap = 3;
  const at::Tensor logits = kCap * at::tanh(at::linear(input, weight) / kCap);
  const at::Tensor entropy = at::cross_entropy_loss(logits, targets, {}, at::Reduction::Sum);
  const at::Tensor squares = logits.logsumexp(1).square().masked_fill(targets == ops::kIgnoreIndex, 0).sum();
  const Tensors expected = torch::autograd::grad({entropy + (0.1 * squares)}, {input, weight});
  const auto check = [&] {
    const at::Tensor actual = ops::linear_cross_entropy(input, weight, targets, {}, kCap, /*z_loss=*/0.1);
    EXPECT_TRUE(close(actual, entropy));
    const Tensors found = torch::autograd::grad({actual}, {input, weight});
    for (const int i : {0, 1}) EXPECT_TRUE(close(found[i], expected[i]));
  };
  check();
  const ops::PlainScope plain;
  check();
}

TEST_P(LinearCrossEntropy, ComputesOnlyTheGradientsThatAreNeeded) {
  (kUpstream * ops::linear_cross_entropy(input, weight.detach(), targets)).backward();
  (kUpstream * ops::linear_cross_entropy(input.detach(), weight, targets)).backward();
  EXPECT_TRUE(close(input.grad(), grads[0]));
  EXPECT_TRUE(close(weight.grad(), grads[1]));
  const at::NoGradGuard no_grad;
  EXPECT_TRUE(close(scaled_loss(), kUpstream * loss));
}

TEST_P(LinearCrossEntropy, IsZeroIfEveryTargetIsIgnored) {
  targets = at::full_like(targets, ops::kIgnoreIndex);
  const at::Tensor actual = scaled_loss();
  actual.backward();
  for (const at::Tensor& zero : {actual, input.grad(), weight.grad()})
    EXPECT_EQ(zero.count_nonzero().item<int64_t>(), 0);
}

TEST_P(LinearCrossEntropy, NeverReadsTheRowOfAnIgnoredTarget) {
  input.detach().masked_fill_((targets == ops::kIgnoreIndex).unsqueeze(1), NAN);
  const at::Tensor actual = scaled_loss();
  actual.backward();
  EXPECT_TRUE(close(actual, kUpstream * loss));
  EXPECT_TRUE(close(input.grad(), grads[0]));
  EXPECT_TRUE(close(weight.grad(), grads[1]));
}

TEST_P(LinearCrossEntropy, LeavesTheWeightsGradientToAWeightPassThatNeverReadsTheWeight) {
  auto [input_grads, rest] = backward_inputs({scaled_loss()}, {at::ones({})}, {input});
  EXPECT_TRUE(close(input_grads[0], grads[0]));
  EXPECT_FALSE(weight.grad().defined());
  weight.storage().set_data_ptr_noswap(at::DataPtr(nullptr, at::kCPU));
  backward_weights(std::move(rest));
  EXPECT_TRUE(close(weight.grad(), grads[1]));
}

TEST_P(LinearCrossEntropy, RunsInBfloat16) {
  const Tensors narrow{input.detach().to(at::kBFloat16).requires_grad_(),
                       weight.detach().to(at::kBFloat16).requires_grad_()};
  for (const int passes : {1, 2}) {
    (kUpstream * ops::linear_cross_entropy(narrow[0], narrow[1], targets)).backward();
    for (const int i : {0, 1}) EXPECT_TRUE(close(narrow[i].grad(), passes * grads[i], 1e-2));
  }
}

TEST_P(LinearCrossEntropy, GivesTheSameBitsWithAnyNumberOfThreads) {
  const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] {
    at::set_num_threads(threads);
    ops::set_reproducible(false);
  });
  ops::set_reproducible(true);
  std::vector<Tensors> results;
  for (const int threads : {1, 3}) {
    at::set_num_threads(threads);
    results.push_back(torch::autograd::grad({scaled_loss()}, {input, weight}));
  }
  for (const int i : {0, 1}) EXPECT_TRUE(at::equal(results[0][i], results[1][i]));
}

TEST_P(LinearCrossEntropy, SumsOverUnevenShardsOfWhichOneIsEmpty) {
  on_ranks(3, [&](const Group& world) {
    const std::array<int64_t, 4> cuts{0, 110'001, 110'001, weight.size(0)};
    const auto own = [&](const at::Tensor& all) { return all.slice(0, cuts[world.rank()], cuts[world.rank() + 1]); };
    const ops::ClassShard shard{cuts[world.rank()], weight.size(0), [&](const at::Tensor& tensor) {
                                  const at::Tensor all = at::stack(Tensors(world.size(), tensor));
                                  world.all_gather(all.flatten(0, 1), tensor).wait();
                                  return all;
                                }};
    const auto check = [&] {
      const Tensors leaves{input.detach().requires_grad_(), own(weight).detach().requires_grad_()};
      const at::Tensor actual = ops::linear_cross_entropy(leaves[0], leaves[1], targets, shard);
      (kUpstream * actual).backward();
      world.all_reduce(leaves[0].grad()).wait();
      EXPECT_TRUE(close(actual, loss));
      EXPECT_TRUE(close(leaves[0].grad(), grads[0]));
      EXPECT_TRUE(close(leaves[1].grad(), own(grads[1])));
    };
    check();
    EXPECT_THAT([&] { ops::linear_cross_entropy(input, own(weight), at::full_like(targets, 150'000), shard); },
                throws("target 150000", "0 to 149999"));
    const ops::PlainScope plain;
    check();
  });
}

TEST(LinearCrossEntropyOnOtherDevices, WorksInChunksWithoutWaitingForTheDevice) {
  const Head head(4200, 2100);
  const at::Device device(mock::kDevice, 0);
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const Tensors leaves{head.input.detach().to(device, dtype).requires_grad_(),
                         head.weight.detach().to(device, dtype).requires_grad_()};
    const at::Tensor targets = head.targets.to(device);
    mock::take_timeline(0);
    const at::Tensor actual = ops::linear_cross_entropy(leaves[0], leaves[1], targets);
    EXPECT_TRUE(mock::take_timeline(0).host_waits.empty());
    (Head::kUpstream * actual).backward();
    const double tolerance = dtype == at::kFloat ? 1e-5 : 1e-2;
    EXPECT_TRUE(close(actual.cpu(), head.loss, tolerance));
    for (const int i : {0, 1}) EXPECT_TRUE(close(leaves[i].grad().cpu(), head.grads[i], tolerance));
  }
}

TEST(LinearCrossEntropyMemory, GrowsByASmallShareOfTheLogitsWithEightTimesTheTokens) {
  constexpr int64_t kClasses = 150'000;
  const at::Tensor weight = random({kClasses, 32}, 1).requires_grad_();
  weight.mutable_grad() = at::zeros_like(weight);
  const auto peak = [&](int64_t tokens) {
    return peak_bytes([&] {
      ops::linear_cross_entropy(random({tokens, 32}, 2).requires_grad_(), weight, at::arange(tokens)).backward();
    });
  };
  for (const int64_t tokens : {64, 128}) {
    const int64_t few = peak(tokens);
    EXPECT_GT(few, weight.nbytes());
    EXPECT_LT(peak(8 * tokens) - few, 0.15 * static_cast<double>(7 * tokens * kClasses * sizeof(float)));
  }
}

}  // namespace
}  // namespace braid::test
