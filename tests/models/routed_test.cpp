#include <braid/comm/counter.h>
#include <braid/models/context_plan.h>
#include <braid/models/decoding.h>
#include <braid/nn/recompute.h>
#include <braid/pipeline/pipeline.h>

#include "tests/models/routed_fixture.h"

namespace braid::test {
namespace {

TEST(RoutedBlock, ItsOutputIsTheWeightedSumOfEachTokensExpertsAndTheSharedOne) {
  DecoderConfig config = kOddSharedMixture;
  config.residual_dropout = 0;
  const Layers layers = with_values({decoder_layers(config)[2].parts().at(1)});
  const auto weights = layers[0].module().named_parameters();
  const auto modules = layers[0].module().named_modules();
  const at::Tensor x = random({2, 7, config.dim}, 1).requires_grad_();
  const Tensors outputs = forward(layers, {x});

  const auto mlp = [&](const at::Tensor& rows, const std::function<at::Tensor(std::string)>& weight) {
    return at::linear(at::silu(at::linear(rows, weight("gate_proj"))) * at::linear(rows, weight("up_proj")),
                      weight("down_proj"));
  };
  const at::Tensor input = at::rms_norm(x, {config.dim}, weights["post_attention_layernorm.weight"], config.norm_eps);
  const Routes routes = dynamic_cast<RouterImpl&>(*modules["mlp.gate"]).forward(input);
  at::Tensor expected =
      x + mlp(input, [&](const auto& name) { return weights["mlp.shared_experts." + name + ".weight"]; });
  for (int64_t expert = 0; expert < config.experts->routing.experts; ++expert) {
    const at::Tensor factor = (routes.weights * routes.choices.eq(expert)).sum(1).view({2, 7, 1});
    expected =
        expected + (factor * mlp(input, [&](const auto& name) { return weights["mlp.experts." + name][expert]; }));
  }
  EXPECT_TRUE(close(outputs.at(0), expected));
  // The model has two routed blocks.
  EXPECT_EQ(dynamic_cast<RouterImpl&>(*modules["mlp.gate"]).routing().balance_loss, 0.2 / 2);
  Tensors leaves = weights.values();
  leaves.push_back(x);
  const Tensors actual = torch::autograd::grad({outputs[0].square().sum() + outputs.at(1)}, leaves);
  const Tensors wanted = torch::autograd::grad({expected.square().sum() + routes.balance_loss}, leaves);
  for (size_t i = 0; i < leaves.size(); ++i) EXPECT_TRUE(close(actual[i], wanted[i])) << i;
}

TEST(RoutedBlock, APipelineThatCutsRecomputesAndSplitsBackwardCountsEachTokenOnce) {
  const at::Tensor tokens = some_tokens(5, 9, 1);
  for (const DecoderConfig& config : kOddMixtures) {
    const Layers reference = with_values(decoder_layers(config, DecoderOutput::Loss));
    const RoutingLog expected;
    const at::Tensor loss = [&] {
      const ops::PlainScope plain;
      return train_on(reference, tokens);
    }();
    for (const Recompute mode : {Recompute::None, Recompute::Selective, Recompute::Full}) {
      on_ranks(2, [&](const Group& world) {
        Pipeline pipeline(split(decoder_layers(config, DecoderOutput::Loss), {"layers.1.mlp"}), "ZB-H1", 3, world);
        recompute(pipeline.layers(), mode);
        with_values(pipeline.layers());
        const Batch batch{.inputs = {tokens}, .named = named_inputs(tokens)};
        const StepOptions options{.loss = StepOptions::Loss::Sum, .loss_scale = 1.0 / 7};
        const RoutingLog log;
        EXPECT_NEAR(pipeline.step(batch, options).loss.item<double>(), loss.item<double>() / 7, 1e-4);
        pipeline.evaluate(batch, options);
        expect_gradients(pipeline.parameters(), parameters(reference), world);
        for (const auto& [name, entry] : log.routers()) {
          EXPECT_TRUE(entry.counts().equal(expected.routers().at(name).counts())) << name;
          EXPECT_TRUE(close(entry.balance_loss(), expected.routers().at(name).balance_loss())) << name;
        }
        EXPECT_EQ(log.routers().contains("layers.1.mlp.gate"), world.rank() == 1);
      });
    }
  }
}

TEST(RoutedBlock, TheBalanceLossOfAPipelineIsAMeanOrASumAsTheLossFunctionsResultIs) {
  const at::Tensor tokens = some_tokens(5, 9, 1);
  const NamedTensors with_targets = named_inputs(tokens);
  const NamedTensors without_targets = {{kSampleKeys, with_targets.at(kSampleKeys)}};
  const auto loss = [&](const NamedTensors& named, StepOptions::Loss kind, int microbatches) {
    const auto nothing = [](const Tensors& outputs, const Tensors& /*targets*/) { return outputs[0].mean() * 0; };
    Pipeline pipeline(split(with_values(decoder_layers(kOddMixture)), {}), "1F1B", microbatches, Group(), nothing);
    return pipeline.step({.inputs = {tokens}, .named = named}, {.loss = kind}).loss;
  };
  using enum StepOptions::Loss;
  EXPECT_TRUE(close(loss(with_targets, SampleMean, 3), loss(without_targets, SampleMean, 1)));
  EXPECT_TRUE(close(loss(with_targets, Sum, 3), loss(with_targets, Sum, 1)));
  EXPECT_THAT([&] { loss(without_targets, Sum, 3); }, throws("'layers.0.mlp.gate' needs the targets", "kTargets"));
}

TEST(RoutedBlock, ContextParallelRanksHaveTheJitterAndBalanceLossOfWholeSequencesEvenWithoutAToken) {
  on_ranks(3, [](const Group& world) {
    for (const int64_t length : {11, 2}) {
      const at::Tensor tokens = some_tokens(2, length, 1);
      const auto run = [&](const Group& group) {
        const Layers layers = decoder_layers(kOddMixture, DecoderOutput::Loss);
        if (group.size() > 1) parallelize(layers, group, decoder_context_plan(kOddMixture));
        NamedTensors named = named_inputs(tokens);
        named[kTokenMask] = at::arange(length) < at::tensor({length, length / 2}).unsqueeze(1);
        RoutingLog log;
        forward(with_values(layers), {tokens}, named);
        log.sum_over(group);
        const at::Tensor loss = named.at(kAddedLoss).detach().clone();
        group.all_reduce(loss).wait();
        return std::pair(loss, log.routers().at("layers.1.mlp.gate"));
      };
      const auto [loss, entry] = run(world);
      const auto [expected_loss, expected] = run(Group());
      EXPECT_TRUE(close(loss, expected_loss));
      EXPECT_TRUE(entry.counts().equal(expected.counts()));
      EXPECT_TRUE(close(entry.balance_loss(), expected.balance_loss()));
    }
  });
}

TEST(RoutedBlock, DecodingGivesTheLogitsOfTheWholeSequence) {
  const at::NoGradGuard no_grad;
  const at::Tensor tokens = some_tokens(2, 6, 1);
  for (const DecoderConfig& config : kOddMixtures) {
    const Layers layers = with_values(decoder_layers(config));
    for (const Layer& layer : layers) layer.module().eval();
    const auto logits = [&](const at::Tensor& input) { return forward(layers, {input}, {{kSampleKeys, {}}})[0]; };
    const at::Tensor expected = logits(tokens);
    Decoding decoding;
    Tensors parts;
    for (const at::Tensor& part : tokens.split_with_sizes({4, 1, 1}, 1)) {
      parts.push_back(logits(part));
      decoding.advance(part.size(1));
    }
    EXPECT_TRUE(close(at::cat(parts, 1), expected));
  }
}

TEST(RoutedBlock, TensorParallelismSumsTheRoutedAndTheSharedExpertsTogether) {
  on_ranks(2, [](const Group& world) {
    const Layers layers = decoder_layers(kOddSharedMixture);
    parallelize(layers, world, decoder_plan(kOddSharedMixture, /*sequence_parallel=*/false));
    with_values(layers);
    const at::NoGradGuard no_grad;
    const CommCounter counter;
    forward({layers[2]}, {random({2, 5, kOddSharedMixture.dim}, 1)}, {{kSampleKeys, sample_keys(1, 0, 2)}});
    EXPECT_EQ(counter.total().count, 2);
  });
}

TEST(RoutedBlock, TensorParallelismGivesTheGradientsAndCountsOfOneProcess) {
  for (const int ranks : {2, 3}) {
    on_ranks(ranks, [&](const Group& world) {
      for (const DecoderConfig& config : kOddMixtures) {
        const Layers reference = with_values(decoder_layers(config, DecoderOutput::Loss));
        const at::Tensor expected = [&] {
          const ops::PlainScope plain;
          return train_on(reference);
        }();
        for (const bool sequence_parallel : {false, true}) {
          const Layers layers = decoder_layers(config, DecoderOutput::Loss);
          parallelize(layers, world, decoder_plan(config, sequence_parallel));
          const RoutingLog log;
          EXPECT_TRUE(close(train_on(with_values(layers)), expected));
          expect_gradients(parameters(layers), parameters(reference));
          EXPECT_EQ(log.routers().at("layers.1.mlp.gate").counts().sum().item<double>(),
                    3 * 21 * config.experts->routing.active);
        }
      }
    });
  }
}

}  // namespace
}  // namespace braid::test
