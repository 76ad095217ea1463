// LoRA on routed experts.

#include <braid/models/experts.h>
#include <braid/nn/recompute.h>

#include "tests/lora/fixture.h"
#include "tests/models/routed_fixture.h"

#include <ATen/ATen.h>

namespace braid::test {
namespace {

Layers adapted_mixture(const DecoderConfig& config, const LoraOptions& options) {
  const Layers layers = decoder_layers(config, DecoderOutput::Loss);
  add_lora(layers, options);
  return layers;
}

const std::vector<LoraOptions> kMixtureCases = {{.rank = 3, .dropout = 0.3},
                                                {.rank = 2, .alpha = 3, .targets = {"experts.up_proj"}}};

TEST(LoraExperts, EachExpertHasItsOwnPairAndTheRouterIsFrozen) {
  const Parameters trained =
      trainable(parameters(adapted_mixture(kOddMixture, {.rank = 3, .targets = {"layers.1.mlp.experts.down_proj"}})));
  ASSERT_THAT(names_of(trained),
              ::testing::ElementsAre("layers.1.mlp.experts.lora_A.down_proj", "layers.1.mlp.experts.lora_B.down_proj"));
  EXPECT_THAT(trained[0].shape(), ::testing::ElementsAre(5, 3, 13));
  EXPECT_THAT(trained[1].shape(), ::testing::ElementsAre(5, 22, 3));
  const Parameters by_default = trainable(parameters(adapted_mixture(kOddMixture, {})));
  EXPECT_EQ(by_default.size(), 2 * 7 * 2);
  for (const Parameter& parameter : by_default) EXPECT_TRUE(is_adapter(parameter.name())) << parameter.name();
  EXPECT_THAT([] { adapted_mixture(kOddMixture, {.targets = {"gate"}}); }, throws("'gate'", "gate_proj"));
}

TEST(LoraExperts, GradientsAreThoseOfTheMergedWeights) {
  Experts experts({.experts = 3, .dim = 6, .ffn_dim = 5});
  add_lora(experts, {.rank = 2, .alpha = 3});
  for (const Parameter& parameter : parameters(experts))
    parameter.assign(0.4 * random(parameter.shape(), std::hash<std::string>()(parameter.name()) % 1000));
  const at::Tensor rows = random({7, 6}, 1);
  const at::Tensor output = experts.forward(rows, at::tensor({4, 0, 3}, at::kLong));

  const auto own = experts.named_parameters();
  const auto project = [&](const at::Tensor& x, const std::string& name) {
    const at::Tensor weights = own[name] + (1.5 * own["lora_B." + name].bmm(own["lora_A." + name]));
    return weights.index_select(0, at::tensor({0, 0, 0, 0, 2, 2, 2})).bmm(x.unsqueeze(2)).squeeze(2);
  };
  const at::Tensor expected = project(at::silu(project(rows, "gate_proj")) * project(rows, "up_proj"), "down_proj");
  EXPECT_TRUE(close(output, expected));
  const Tensors adapters = local_tensors(trainable(parameters(experts)));
  const Tensors found = torch::autograd::grad({output}, adapters, {rows});
  const Tensors wanted = torch::autograd::grad({expected}, adapters, {rows});
  ASSERT_EQ(found.size(), 6);
  for (size_t i = 0; i < found.size(); ++i) EXPECT_TRUE(close(found[i], wanted[i])) << i;

  merge_lora(experts);
  EXPECT_THAT(names_of(parameters(experts)), ::testing::ElementsAre("gate_proj", "up_proj", "down_proj"));
  EXPECT_TRUE(close(experts.forward(rows, at::tensor({4, 0, 3}, at::kLong)), expected));
}

TEST(LoraExperts, GiveThePlainGradientsAloneRecomputedAndTensorParallel) {
  for (const DecoderConfig& config : kOddMixtures) {
    for (const LoraOptions& options : kMixtureCases) {
      SCOPED_TRACE(fmt::format("{} layers, rank {}", config.layers, options.rank));
      const Layers plain = with_values(adapted_mixture(config, options));
      const at::Tensor loss = [&] {
        const ops::PlainScope scope;
        return train_on(plain);
      }();
      const auto expect_plain = [&](const Layers& layers) {
        EXPECT_TRUE(close(train_on(with_values(layers)), loss));
        expect_gradients(parameters(layers), parameters(plain), 1e-4);
      };
      for (const Recompute mode : {Recompute::None, Recompute::Selective}) {
        const Layers layers = adapted_mixture(config, options);
        recompute(layers, mode);
        expect_plain(layers);
      }
      on_ranks(2, [&](const Group& world) {
        const Layers layers = adapted_mixture(config, options);
        parallelize(layers, world, decoder_plan(config, /*sequence_parallel=*/options.dropout > 0));
        expect_plain(layers);
      });
    }
  }
}

}  // namespace
}  // namespace braid::test
