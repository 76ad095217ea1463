#include <braid/braid.h>
#include <braid/ops/adamw.h>

#include "tests/device/devices.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/parity.h"

namespace braid::test {
namespace {

TEST_F(Device, DropoutHasTheMaskOfTheCpu) {
  on_devices(1, [](const Group& world) {
    const Dropout dropout(0.3, "name");
    for (const at::Tensor& input : {random({5}, 1), random({5, 7}, 2), random({5, 3, 4, 6}, 3)}) {
      const at::Tensor keys = sample_keys(9, 100, 5);
      EXPECT_TRUE(close(dropout->forward(input.to(world.device()), keys).cpu(), dropout->forward(input, keys)));
    }
  });
}

TEST_F(Device, TheLossInSeveralChunksHasThePlainGradients) {
  const Tensors plain = {random({4200, 16}, 0).requires_grad_(), (0.2 * random({2100, 16}, 1)).requires_grad_()};
  const at::Tensor targets = (at::arange(4200) * 7).remainder(2100);
  const at::Tensor expected = at::cross_entropy_loss(at::linear(plain[0], plain[1]), targets, {}, at::Reduction::Sum);
  expected.backward();
  on_devices(1, [&](const Group& world) {
    for (const auto& [dtype, tolerance] : {std::pair(at::kFloat, 1e-5), {at::kBFloat16, 2e-2}}) {
      const auto leaf = [&world, type = dtype](const at::Tensor& values) {
        return values.detach().to(world.device(), type).requires_grad_();
      };
      const Tensors own = {leaf(plain[0]), leaf(plain[1])};
      const at::Tensor loss = ops::linear_cross_entropy(own[0], own[1], targets.to(world.device()));
      loss.backward();
      EXPECT_TRUE(close(loss.cpu(), expected, tolerance));
      for (const size_t i : {0, 1})
        EXPECT_TRUE(close(own[i].grad().to(at::kCPU, at::kFloat), plain[i].grad(), tolerance));
    }
  });
}

void run_a_decoder(const Group& world, int64_t token, int64_t target) {
  const DecoderConfig config{.vocab_size = 11, .dim = 8, .layers = 1, .heads = 2, .ffn_dim = 8};
  const Layers layers = decoder_layers(config, DecoderOutput::Loss);
  parallelize(layers, world, decoder_plan(config));
  to_device(layers, world.device());
  initialize(parameters(layers), 0);
  const auto filled = [&](int64_t value) {
    return at::full({1, 4}, value, at::dtype(at::kLong).device(world.device()));
  };
  NamedTensors named = {{kTargets, filled(target)}};
  forward(layers, {filled(token)}, named);
  named.at(kAddedLoss).cpu();
}

// A failed assertion spoils a GPU for the rest of the process, so each case has a process of its own.
TEST_F(Device, AnIndexOutsideTheVocabularyIsTheSameErrorInAnyLayout) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [](int ranks, int64_t token, int64_t target) {
    try {
      on_devices(ranks, [=](const Group& world) { run_a_decoder(world, token, target); });
    } catch (const std::exception&) {
      std::_Exit(1);
    }
  };
  for (const int ranks : {1, 2}) {
    for (const int index : {-1, 11}) {
      EXPECT_DEATH(run(ranks, index, 0), "a token is outside the vocabulary, which runs from 0 to 10");
      EXPECT_DEATH(run(ranks, 0, index), "a target is outside the vocabulary, which runs from 0 to 10");
    }
  }
}

TEST_F(Device, AdamWIsAnInPlaceOperatorToAutograd) {
  on_devices(1, [](const Group& world) {
    const at::Tensor weight = random({7}, 0).to(world.device()).requires_grad_();
    const Tensors moments = {at::zeros_like(weight), at::zeros_like(weight)};
    const at::Tensor loss = weight.square().sum();
    ops::adamw(weight, at::ones_like(weight), moments[0], moments[1], {.lr = 0.1, .step = 1});
    for (const at::Tensor& moment : moments) EXPECT_GT(moment._version(), at::zeros_like(weight)._version());
    EXPECT_THAT([&] { loss.backward(); }, throws<c10::Error>("modified by an inplace operation"));
  });
}

}  // namespace
}  // namespace braid::test
